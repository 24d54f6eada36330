//! What the table says about one setting.

use serde_json::Value as Json;

use super::table::Config;
use super::value::Form;

pub(super) struct Setting {
    pub flag: Option<&'static str>,
    /// Its place in the config file, with a dot between the levels.
    pub field: Option<&'static str>,
    /// The flag applies beside `--config` too, and wins over the file.
    pub beside_config: bool,
    /// A zero in the file means zero, not the default.
    pub zero_is_literal: bool,
    pub effect: Effect,
    pub help: &'static str,
    pub default: &'static str,
    pub hint: &'static str,
    pub form: Form,
    pub allowed: fn() -> String,
    /// Fails, and changes nothing, if the text is not allowed.
    pub set: fn(&mut Config, &str) -> Option<()>,
    pub get: fn(&Config) -> Json,
    pub flag_text: fn(&Json) -> Option<String>,
}

#[derive(Clone, Copy)]
pub(super) enum Effect {
    Always,
    /// The text ends the sentence "it applies only ...".
    Only(&'static str, fn(&Config) -> bool),
    /// The text is the reason.
    Never(&'static str),
}

/// The part of a `Setting` that does not follow from its type.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub flag: Option<&'static str>,
    pub field: Option<&'static str>,
    pub beside_config: bool,
    pub zero_is_literal: bool,
    pub effect: Effect,
}

const NOWHERE: Place = Place {
    flag: None,
    field: None,
    beside_config: false,
    zero_is_literal: false,
    effect: Effect::Always,
};

pub(super) const fn both(flag: &'static str, field: &'static str) -> Place {
    Place { flag: Some(flag), field: Some(field), ..NOWHERE }
}

pub(super) const fn flag(flag: &'static str) -> Place {
    Place { flag: Some(flag), ..NOWHERE }
}

pub(super) const fn field(field: &'static str) -> Place {
    Place { field: Some(field), ..NOWHERE }
}

impl Place {
    pub(super) const fn beside_config(self) -> Place {
        Place { beside_config: true, ..self }
    }

    pub(super) const fn literal_zero(self) -> Place {
        Place { zero_is_literal: true, ..self }
    }

    pub(super) const fn effect(self, effect: Effect) -> Place {
        Place { effect, ..self }
    }
}

impl Setting {
    /// Why the setting does nothing under `config`, if so.
    pub(super) fn idle(&self, config: &Config) -> Option<String> {
        match self.effect {
            Effect::Always => None,
            Effect::Only(when, holds) => {
                (!holds(config)).then(|| format!("it applies only {when}"))
            }
            Effect::Never(reason) => Some(reason.into()),
        }
    }

    pub(super) fn differs_from_default(&self, config: &Config) -> bool {
        (self.get)(config) != (self.get)(&Config::default())
    }
}

/// Makes, from one list of `name: Type = "default", place;`, both the struct `Config` that holds
/// the values and the `TABLE` that describes them. A row's doc comment is its help text.
macro_rules! table {
    ($($(#[doc = $help:literal])+ $name:ident: $type:ty = $default:literal, $place:expr;)+) => {
        #[derive(Clone, Debug, PartialEq)]
        pub(super) struct Config {
            $(pub $name: $type,)+
        }

        impl Default for Config {
            fn default() -> Config {
                Config { $($name: Value::parse($default).expect("defaults are valid"),)+ }
            }
        }

        pub(super) static TABLE: &[Setting] = &[$({
            let place = $place;
            Setting {
                flag: place.flag,
                field: place.field,
                beside_config: place.beside_config,
                zero_is_literal: place.zero_is_literal,
                effect: place.effect,
                help: concat!($($help),+).trim_ascii(),
                default: $default,
                hint: <$type>::HINT,
                form: <$type>::FORM,
                allowed: <$type>::allowed,
                set: |config, text| Value::parse(text.trim()).map(|value| config.$name = value),
                get: |config| config.$name.to_json(),
                flag_text: <$type>::flag_text,
            }
        },)+];
    };
}

pub(super) use table;
