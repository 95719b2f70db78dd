//! Options as targetcli carries them: `key=value;key=value`, percent-encoded, or `default`.

use std::path::PathBuf;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::device::DeviceOptions;
use super::options::{
    Options, parse_limit, parse_physical, parse_product, parse_serial, parse_vendor,
};
use crate::api::error::{Result, error, refuse, require};
use crate::api::values::{choice_name, parse_choice, parse_switch};

/// The TCMU subtype that this handler serves: `user:mem` in targetcli.
pub const SUBTYPE: &str = "mem";
pub const CFGSTRING_HELP: &str =
    "Disks in RAM. cfgstring is 'default' or key=value;key=value, as in limit=64M;physical=4096";
const KEYS: &str = "physical, limit, serial, vendor, product, read-only, rotational, allow-erase, from, format, allow-backing, cache, persist";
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

fn parse_image(text: &str) -> Result<PathBuf> {
    require!(
        text.starts_with('/'),
        Invalid,
        "give the image's absolute path"
    );
    Ok(text.into())
}

impl Options {
    pub fn from_cfgstring(text: &str) -> Result<Options> {
        Options::with_cfgstring(Options::default(), text)
    }

    pub(in crate::api) fn with_cfgstring(mut options: Options, text: &str) -> Result<Options> {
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
            require!(
                !seen.contains(&DeviceOptions::short_key(key)),
                Invalid,
                "the key {key:?} is given twice; keep one"
            );
            seen.push(DeviceOptions::short_key(key));
            let known = options
                .set(key, value)
                .map_err(|error| error.during(format!("bad value for {key:?}")))?;
            match key {
                _ if known => {}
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
                    "unknown key {key:?}; the keys are {KEYS}, {}",
                    DeviceOptions::KEYS.join(", ")
                ),
            }
        }
        Ok(options)
    }

    /// Returns whether the key is known.
    fn set(&mut self, key: &str, value: Option<&str>) -> Result<bool> {
        let decoded = value
            .map(|value| percent_decode_str(value).decode_utf8())
            .transpose()
            .map_err(|_| error!(Invalid, "it is not UTF-8"))?;
        let text = || {
            decoded
                .as_deref()
                .ok_or_else(|| error!(Invalid, "write {key}=VALUE"))
        };
        match key {
            "physical" => self.physical = Some(parse_physical(text()?)?),
            "limit" => self.limit = Some(parse_limit(text()?)?),
            "serial" => self.serial = Some(parse_serial(text()?)?),
            "vendor" => self.vendor = Some(parse_vendor(text()?)?),
            "product" => self.product = Some(parse_product(text()?)?),
            "read-only" => self.read_only = parse_switch(value)?,
            "rotational" => self.rotational = parse_switch(value)?,
            "allow-erase" => self.allow_erase = parse_switch(value)?,
            "from" => self.from = Some(parse_image(text()?)?),
            "format" => self.image.format = Some(parse_choice(text()?)?),
            "allow-backing" => self.image.allow_backing = parse_switch(value)?,
            "cache" => self.cache = Some(parse_choice(text()?)?),
            "persist" => self.persist = parse_switch(value)?,
            "origin" => self.origin = Some(parse_choice(text()?)?),
            _ => return self.model.set(key, decoded.as_deref()),
        }
        Ok(true)
    }

    pub fn to_cfgstring(&self) -> Result<String> {
        let switch = |on: bool| on.then(|| "1".to_owned());
        let values = [
            ("physical", self.physical.map(|size| size.to_string())),
            ("limit", self.limit.map(|size| size.to_string())),
            ("serial", self.serial.clone()),
            ("vendor", self.vendor.clone()),
            ("product", self.product.clone()),
            ("read-only", switch(self.read_only)),
            ("rotational", switch(self.rotational)),
            ("allow-erase", switch(self.allow_erase)),
            (
                "from",
                self.from
                    .as_ref()
                    .map(|path| path.to_string_lossy().into_owned()),
            ),
            ("format", self.image.format.as_ref().map(choice_name)),
            ("allow-backing", switch(self.image.allow_backing)),
            ("cache", self.cache.as_ref().map(choice_name)),
            ("persist", switch(self.persist)),
            ("origin", self.origin.as_ref().map(choice_name)),
        ];
        let given = values
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)));
        let items: Vec<_> = given.chain(self.model.items()).collect();
        let spell = |name: fn(&str) -> &str| {
            let items = items.iter().map(|(key, value)| {
                format!("{}={}", name(key), utf8_percent_encode(value, ESCAPED))
            });
            items.collect::<Vec<_>>().join(";")
        };
        let mut text = spell(|key| key);
        if text.len() > ROOMY_LEN {
            text = spell(DeviceOptions::short_key);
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
    use clap::Args;

    use super::*;
    use crate::api::{Cache, Format, ImageOptions, Origin};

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
                format: Some(Format::Raw),
                allow_backing: true,
            },
            cache: Some(Cache::Volatile),
            persist: true,
            origin: Some(Origin::Clone),
            model: DeviceOptions::default(),
        };
        let every_key = "rev=1%20;lowest-aligned=7;io-min=4K;io-opt=none;max-transfer=4608;\
            discard=unmap+write-same-10;dg=1M;da=512;dm=1G;dz=no;wm=33553920;removable;ie;type=cdrom;\
            zoned=8M;zone-conventional=2;zone-max-open=3;alua;multi-lun;record";
        let kinds = Options {
            vendor: Some(String::new()),
            ..Options::from_cfgstring(every_key).unwrap()
        };
        assert_eq!(kinds.model.items().len(), DeviceOptions::KEYS.len());
        for options in [options, kinds, Options::default()] {
            assert_eq!(
                Options::from_cfgstring(&options.to_cfgstring().unwrap()).unwrap(),
                options
            );
        }
    }

    #[test]
    fn the_keys_are_the_flags() {
        let command = Options::augment_args(clap::Command::new("create"));
        let mut flags: Vec<_> = command
            .get_arguments()
            .filter_map(|argument| argument.get_long())
            .collect();
        let mut keys: Vec<_> = KEYS
            .split(", ")
            .chain(DeviceOptions::KEYS.iter().copied())
            .collect();
        flags.sort_unstable();
        keys.sort_unstable();
        assert_eq!(flags, keys);
        assert!(
            flags
                .iter()
                .all(|key| !matches!(Options::default().set(key, None), Ok(false)))
        );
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
