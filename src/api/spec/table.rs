//! What a row of the options' table says, and all that follows from the rows.

use super::transport::Interface;
use crate::api::error::{Result, error};
use crate::api::values::parse_switch;

/// The transports that can present an option.
#[derive(Clone, Copy)]
pub enum ShownBy {
    /// The engine serves it, or it changes nothing that a client would rely on.
    Any,
    Only(&'static [Interface]),
}

/// An option of `O`.
pub struct Row<O> {
    /// The flag, and the key of a cfgstring.
    pub key: &'static str,
    /// For a cfgstring that would not fit otherwise.
    pub short: &'static str,
    pub is_inherited: bool,
    /// The first release does not know it, so a manifest that has it requires a feature of its name.
    pub is_feature: bool,
    pub shown_by: ShownBy,
    /// As `set` takes it. None unless it is given.
    pub get: fn(&O) -> Option<String>,
    pub set: fn(&mut O, Option<&str>) -> Result<()>,
    /// Takes the second's value unless it is given.
    pub fill: fn(&mut O, &O),
}

/// A field of the table: an `Option`, or a `bool` for a switch.
pub trait Field: Clone + Default + PartialEq {
    fn is_unset(&self) -> bool {
        *self == Self::default()
    }
}

impl Field for bool {}
impl<T: Clone + PartialEq> Field for Option<T> {}

pub fn value_of<'a>(key: &str, text: Option<&'a str>) -> Result<&'a str> {
    text.ok_or_else(|| error!(Invalid, "write {key}=VALUE"))
}

pub fn set_switch(switch: &mut bool, text: Option<&str>) -> Result<()> {
    parse_switch(text).map(|on| *switch = on)
}

/// Makes structs of flags, and `ROWS` for the first, in which the others are fields.
macro_rules! table {
    ($(
        $(#[$outer:meta])*
        $name:ident $(in $within:ident)? {$(
            $(#[$inner:meta])*
            $field:ident: $type:ty = [
                $key:literal $(| $short:literal)? $(, $parse:expr, $show:expr)?;
                inherited: $inherited:literal, feature: $feature:literal, $shown_by:expr
            ],
        )+} $(+ { $($rest:tt)+ })?
    )+) => {
        $(
            $(#[$outer])*
            #[derive(Debug, Clone, Default, PartialEq, clap::Args, serde::Serialize, serde::Deserialize)]
            #[serde(default, deny_unknown_fields)]
            #[command(about = None, long_about = None)]
            pub struct $name {
                $($(#[$inner])* #[arg(long = $key $(, value_parser = $parse)?)] pub $field: $type,)+
                $($($rest)+)?
            }
        )+

        pub static ROWS: std::sync::LazyLock<Vec<Row<Options>>> = std::sync::LazyLock::new(|| {
            let mut rows = Vec::new();
            $({
                fn part(options: &Options) -> &$name { &(*options)$(.$within)? }
                fn part_mut(options: &mut Options) -> &mut $name { &mut (*options)$(.$within)? }
                rows.extend([$(Row {
                    key: $key,
                    short: [$($short,)? $key][0],
                    is_inherited: $inherited,
                    is_feature: $feature,
                    shown_by: $shown_by,
                    get: |options| table!(@get part(options).$field $(, $show)?),
                    set: |options, text| table!(@set $key, part_mut(options).$field, text $(, $parse)?),
                    fill: |options, other| if part(options).$field.is_unset() {
                        part_mut(options).$field.clone_from(&part(other).$field)
                    },
                },)+]);
            })+
            rows
        });
    };
    (@get $place:expr) => { $place.then(|| "1".to_owned()) };
    (@get $place:expr, $show:expr) => { $place.as_ref().map($show) };
    (@set $key:literal, $place:expr, $text:ident) => { set_switch(&mut $place, $text) };
    (@set $key:literal, $place:expr, $text:ident, $parse:expr) => {
        TextParser::parse_text(&$parse, value_of($key, $text)?).map(|value| $place = Some(value))
    };
}
pub(super) use table;

/// A parser of clap's that also reads a cfgstring's value.
pub trait TextParser<T> {
    fn parse_text(&self, text: &str) -> Result<T>;
}

impl<T, F: Fn(&str) -> Result<T>> TextParser<T> for F {
    fn parse_text(&self, text: &str) -> Result<T> {
        self(text)
    }
}

impl<T: clap::ValueEnum + Send + Sync> TextParser<T> for clap::builder::EnumValueParser<T> {
    fn parse_text(&self, text: &str) -> Result<T> {
        crate::api::values::parse_choice(text)
    }
}

impl TextParser<std::path::PathBuf> for clap::builder::PathBufValueParser {
    /// The daemon has another current folder.
    fn parse_text(&self, text: &str) -> Result<std::path::PathBuf> {
        (text.starts_with('/').then(|| text.into()))
            .ok_or_else(|| error!(Invalid, "give the image's absolute path"))
    }
}
