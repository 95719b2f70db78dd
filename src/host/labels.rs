//! What tells one instance's kernel objects from another's.
//!
//! The machine's main instance, `/run/tcmu-mem` outside any container, has the labels of the first release.
//! That release takes whatever bears them for its own, so every other instance has labels that it does not know.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::api::Instance;
use crate::host::files::read_attribute;
use crate::host::machine::{dev_is_devtmpfs, random_hex};
use crate::host::process::init;

pub const TAG_DIGITS: usize = 5;
/// The kernel's constant for the pid namespace that it boots in.
const FIRST_PID_NAMESPACE: &str = "pid:[4026531836]";

#[derive(Debug, Clone, PartialEq)]
pub struct Labels {
    /// None for the main instance.
    tag: Option<String>,
    /// No other instance makes links under the same names in its `/dev`.
    plain_links: bool,
}

/// What a backstore or an NBD device says of itself.
#[derive(Debug, PartialEq)]
pub struct Label {
    tag: Option<String>,
    /// Its disk's.
    pub id: String,
}

impl Label {
    pub fn parse(text: &str) -> Option<Label> {
        let (tag, id) = text.trim().strip_prefix("tcmu-mem")?.split_once(':')?;
        let tag = if tag.is_empty() {
            None
        } else {
            Some(tag.strip_prefix('/')?.to_owned())
        };
        Some(Label {
            tag,
            id: id.to_owned(),
        })
    }
}

fn is_main(instance: &Instance) -> bool {
    instance.is_roots_default()
        && fs::read_link("/proc/self/ns/pid")
            .is_ok_and(|name| name == Path::new(FIRST_PID_NAMESPACE))
        && init::require_same_file(instance.folder()).is_ok()
}

/// A devtmpfs is the same wherever it is mounted, and so is a `/dev/disk` that is bound from one.
fn shares_dev() -> bool {
    let mounts = read_attribute("/proc/self/mounts").unwrap_or_default();
    mounts.contains(" /dev/disk") || dev_is_devtmpfs().unwrap_or(true)
}

impl Labels {
    /// The caller holds the instance's lock.
    pub fn of(instance: &Instance) -> Result<Labels> {
        if is_main(instance) {
            return Ok(Labels {
                tag: None,
                plain_links: true,
            });
        }
        let is_tag = |tag: &String| {
            tag.len() == TAG_DIGITS && tag.bytes().all(|digit| digit.is_ascii_hexdigit())
        };
        let tag = match read_attribute(instance.tag()).filter(is_tag) {
            Some(tag) => tag,
            None => {
                let tag = random_hex(TAG_DIGITS);
                fs::write(instance.tag(), &tag)
                    .with_context(|| format!("cannot write {}", instance.tag().display()))?;
                tag
            }
        };
        Ok(Labels {
            tag: Some(tag),
            plain_links: instance.is_roots_default() && !shares_dev(),
        })
    }

    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    /// The label of an object that leads to this disk.
    pub fn label(&self, id: &str) -> String {
        match self.tag() {
            None => format!("tcmu-mem:{id}"),
            Some(tag) => format!("tcmu-mem/{tag}:{id}"),
        }
    }

    pub fn has_made(&self, label: &Label) -> bool {
        label.tag == self.tag
    }

    /// targetcli cannot tell two backstores of one name apart.
    pub fn backstore_name(&self, disk: &str) -> String {
        self.tag()
            .map_or_else(|| disk.to_owned(), |tag| format!("{disk}.{tag}"))
    }

    /// The inverse of `backstore_name`.
    pub fn disk_name<'a>(&self, backstore: &'a str) -> &'a str {
        self.tag()
            .and_then(|tag| backstore.strip_suffix(tag)?.strip_suffix('.'))
            .unwrap_or(backstore)
    }

    pub(super) fn link_prefix(&self) -> String {
        self.tag()
            .filter(|_| !self.plain_links)
            .map_or_else(|| "tcmu-mem-".to_owned(), |tag| format!("tcmu-mem.{tag}-"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instance_keeps_its_tag_and_knows_its_own_labels_alone() {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [one, two, again] = [0, 1, 0]
            .map(|index| Labels::of(&Instance::at(folders[index].path()).unwrap()).unwrap());
        assert_eq!(one, again);
        let label = Label::parse(&one.label("abc")).unwrap();
        assert!(label.id == "abc" && one.has_made(&label) && !two.has_made(&label));
        assert!(!one.has_made(&Label::parse("tcmu-mem:abc").unwrap()));
        // The first release claims what starts so.
        assert!(
            !one.label("abc").starts_with("tcmu-mem:")
                && !one.link_prefix().starts_with("tcmu-mem-")
        );
        assert_eq!(one.disk_name(&one.backstore_name("d.2")), "d.2");
    }
}
