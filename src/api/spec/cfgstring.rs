//! Options as targetcli carries them: `key=value;key=value`, percent-encoded, or `default`.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::options::{Options, ROWS};
use super::table::value_of;
use crate::api::error::{Result, error, refuse, require};
use crate::api::values::{choice_name, parse_choice};

/// The TCMU subtype that this handler serves: `user:mem` in targetcli.
pub const SUBTYPE: &str = "mem";
pub const CFGSTRING_HELP: &str =
    "Disks in RAM. cfgstring is 'default' or key=value;key=value, as in limit=64M;physical=4096";
const ORIGIN: &str = "origin";
/// The kernel keeps 255 bytes of `mem/CFGSTRING`.
const MAX_LEN: usize = 255 - SUBTYPE.len() - 1;
/// What fits after the subtype of any instance. Past it, keys take their short spellings.
const ROOMY_LEN: usize = 240;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_')
    .remove(b'+');

impl Options {
    pub fn from_cfgstring(text: &str) -> Result<Options> {
        let mut options = Options::default();
        options.read_cfgstring(text).map(|_| options)
    }

    /// Returns the keys that it names.
    pub(in crate::api) fn read_cfgstring(&mut self, text: &str) -> Result<Vec<&'static str>> {
        require!(
            text.len() <= MAX_LEN,
            Invalid,
            "the cfgstring has {} bytes; the most is {MAX_LEN}",
            text.len()
        );
        require!(
            !text.contains([',', ' ']),
            Invalid,
            "targetcli cuts a cfgstring at a comma or a space; part keys with ';', and write %2C or %20 in a value"
        );
        let mut seen = Vec::new();
        for item in text
            .split(';')
            .filter(|item| !["", "default"].contains(item))
        {
            let (key, value) = item
                .split_once('=')
                .map_or((item, None), |(key, value)| (key, Some(value)));
            let row = Options::row(key);
            if let Some(known) = row.map(|row| row.key).or((key == ORIGIN).then_some(ORIGIN)) {
                require!(
                    !seen.contains(&known),
                    Invalid,
                    "the key {key:?} is given twice; keep one"
                );
                seen.push(known);
                self.set(known, value)
                    .map_err(|error| error.during(format!("bad value for {key:?}")))?;
                continue;
            }
            match key {
                "size" => refuse!(
                    Invalid,
                    "\"size\" is not a cfgstring key; use targetcli's own size="
                ),
                "block-size" => {
                    refuse!(
                        Invalid,
                        "\"block-size\" is not a cfgstring key; use control=hw_block_size="
                    )
                }
                "timeout" => {
                    refuse!(
                        Invalid,
                        "\"timeout\" is not a cfgstring key; set the attribute cmd_time_out"
                    )
                }
                _ => refuse!(
                    Invalid,
                    "unknown key {key:?}; the keys are {}",
                    ROWS.iter()
                        .map(|row| row.key)
                        .collect::<Vec<_>>()
                        .join(", ")
                ),
            }
        }
        Ok(seen)
    }

    fn set(&mut self, key: &str, value: Option<&str>) -> Result<()> {
        let decoded = value
            .map(|value| percent_decode_str(value).decode_utf8())
            .transpose()
            .map_err(|_| error!(Invalid, "it is not UTF-8"))?;
        match Options::row(key) {
            Some(row) => (row.set)(self, decoded.as_deref()),
            None => parse_choice(value_of(key, decoded.as_deref())?)
                .map(|origin| self.origin = Some(origin)),
        }
    }

    pub fn to_cfgstring(&self) -> Result<String> {
        let spell = |is_short: bool| {
            let given = self
                .given()
                .map(|(row, value)| (if is_short { row.short } else { row.key }, value));
            let origin = self.origin.map(|origin| (ORIGIN, choice_name(&origin)));
            let items = given
                .chain(origin)
                .map(|(key, value)| format!("{key}={}", utf8_percent_encode(&value, ESCAPED)));
            items.collect::<Vec<_>>().join(";")
        };
        let mut text = spell(false);
        if text.len() > ROOMY_LEN {
            text = spell(true);
        }
        require!(
            text.len() <= MAX_LEN,
            Invalid,
            "the options take {} bytes once encoded, and the kernel keeps {MAX_LEN}; shorten the serial",
            text.len()
        );
        Ok(if text.is_empty() {
            "default".to_owned()
        } else {
            text
        })
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::api::{Cache, DeviceOptions, Format, ImageOptions, Origin};

    #[test]
    fn every_option_survives_the_trip() {
        let options = Options {
            physical: Some(4096),
            limit: Some(64 << 20),
            serial: Some("a<b>&\"c;d=%,e".into()),
            vendor: Some("A:B".into()),
            product: Some("My Disk".into()),
            read_only: true,
            rotational: true,
            allow_erase: true,
            from: Some("/srv/é 1.img".into()),
            image: ImageOptions {
                member: Some("a b/c.img".into()),
                format: Some(Format::Raw),
                allow_backing: true,
            },
            cache: Some(Cache::Volatile),
            persist: true,
            origin: Some(Origin::Clone),
            device: DeviceOptions::default(),
            throttle: Default::default(),
        };
        let every_key = "rev=1%20;lowest-aligned=7;io-min=4K;io-opt=none;max-transfer=4608;\
            discard=unmap+write-same-10;dg=1M;da=512;dm=1G;dz=no;wm=33553920;removable;ie;type=cdrom;\
            zoned=8M;zp=6M;zone-conventional=2;zone-max-open=3;alua;multi-lun;record";
        let kinds = Options {
            vendor: Some(String::new()),
            ..Options::from_cfgstring(every_key).unwrap()
        };
        let slow =
            Options::from_cfgstring("like=hdd;iops=5+2@flush;bw=1M;lat=1ms:2s@read;ls=1").unwrap();
        for row in ROWS.iter() {
            assert!(
                [&options, &kinds, &slow]
                    .into_iter()
                    .any(|options| (row.get)(options).is_some()),
                "{}",
                row.key
            );
        }
        for options in [options, kinds, slow, Options::default()] {
            assert_eq!(
                Options::from_cfgstring(&options.to_cfgstring().unwrap()).unwrap(),
                options
            );
        }
    }

    #[test]
    fn no_two_rows_share_a_spelling() {
        for row in ROWS.iter() {
            assert_eq!(
                [row.key, row.short].map(|key| Options::row(key).unwrap().key),
                [row.key; 2]
            );
        }
    }

    #[test]
    fn a_refusal_names_the_key() {
        for (text, expected) in [
            (
                "limt=1G",
                "unknown key \"limt\"; the keys are physical, limit",
            ),
            ("limit=lots", "bad value for \"limit\": not a size"),
            (
                "physical=1000",
                "\"physical\": a physical block is a power of two",
            ),
            ("read-only=maybe", "\"read-only\": write yes or no"),
            ("serial", "write serial=VALUE"),
            ("serial=%FF", "not UTF-8"),
            ("cache=fast", "write none or volatile"),
            ("limit=1G;limit=2G", "twice"),
            ("zoned=1M;z=2M", "twice"),
            ("discard=trim", "\"discard\": write unmap"),
            ("limit=1G,physical=4096", "comma"),
            ("size=1G", "targetcli's own size="),
            (&"x".repeat(300), "the most is 251"),
        ] {
            let error = format!("{:#}", Options::from_cfgstring(text).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
