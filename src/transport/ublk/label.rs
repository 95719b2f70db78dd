//! The 64 bits that the kernel keeps for a ublk device's server: a signature, and the start of the disk's id.
//! Any instance but the main one has its tag between the two.

use crate::host::Labels;

/// In hexadecimal digits, of which a label has 16.
const MAIN_SIGNATURE: &str = "7c3e";
const TAGGED_SIGNATURE: &str = "7d3";
/// It spoils the signature for earlier releases, which would wait for ever for a device with batches.
const BATCHED: u64 = 1 << 63;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Label(pub u64);

fn prefix_of(labels: &Labels) -> String {
    labels.tag().map_or_else(
        || MAIN_SIGNATURE.to_owned(),
        |tag| format!("{TAGGED_SIGNATURE}{tag}"),
    )
}

impl Label {
    pub fn new(labels: &Labels, id: &str) -> Label {
        Label(u64::from_str_radix(&format!("{:0<16.16}", prefix_of(labels) + id), 16).unwrap_or(0))
    }

    pub fn with_batches(self) -> Label {
        Label(self.0 | BATCHED)
    }

    fn digits(self) -> String {
        format!("{:016x}", self.0 & !BATCHED)
    }

    /// The digits of the disk's id. None for another server's device.
    fn id_digits(self) -> Option<String> {
        let digits = self.digits();
        let tagged = || {
            digits
                .strip_prefix(TAGGED_SIGNATURE)?
                .get(crate::host::TAG_DIGITS..)
        };
        digits
            .strip_prefix(MAIN_SIGNATURE)
            .or_else(tagged)
            .map(str::to_owned)
    }

    pub fn is_of_any_instance(self) -> bool {
        self.id_digits().is_some()
    }

    pub fn is_made_by(self, labels: &Labels) -> bool {
        self.digits().starts_with(&prefix_of(labels))
    }

    pub fn leads_to(self, id: &str) -> bool {
        self.id_digits()
            .is_some_and(|digits| id.starts_with(&digits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_of_either_form_leads_to_its_disk() {
        let (folder, id) = (
            tempfile::tempdir().unwrap(),
            "0123456789abcdef0123456789abcdef",
        );
        let labels = Labels::of(&crate::api::Instance::at(folder.path()).unwrap()).unwrap();
        let (tagged, released) = (Label::new(&labels, id), Label(0x7C3E_0123_4567_89AB));
        assert!(tagged.leads_to(id) && released.leads_to(id) && !tagged.leads_to(&id[1..]));
        assert!(tagged.is_made_by(&labels) && !released.is_made_by(&labels));
        let batched = tagged.with_batches();
        assert!(batched.leads_to(id) && batched.is_made_by(&labels) && batched.0 >> 52 != 0x7D3);
        assert!(tagged.0 >> 48 != 0x7C3E && !Label(0).is_of_any_instance());
    }
}
