//! The `--set` values of an op.

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

use crate::names::unknown;

/// Each setting's text, as given or by default.
pub struct Settings(Vec<(&'static str, Option<String>)>);

impl Settings {
    /// `declared` has a `key` or a `key=default` for each setting.
    pub fn new(declared: &[&'static str], given: &[(String, String)]) -> Result<Self> {
        let default = |&entry: &&'static str| {
            entry
                .split_once('=')
                .map_or((entry, None), |(key, value)| (key, Some(value.to_string())))
        };
        let mut settings: Vec<_> = declared.iter().map(default).collect();
        for (nth, (key, value)) in given.iter().enumerate() {
            ensure!(given[..nth].iter().all(|(other, _)| other != key), "{key} is set twice");
            let keys = || settings.iter().map(|&(key, _)| key);
            let position = keys()
                .position(|other| other == key)
                .ok_or_else(|| unknown("setting", key, keys()))?;
            settings[position].1 = Some(value.clone()).filter(|value| !matches!(&value[..], "null" | "None"));
        }
        Ok(Self(settings))
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(other, _)| *other == key)?.1.as_deref()
    }

    /// A number, a boolean or a list, written as in JSON or Python.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parse = |text: &str| {
            let json = text
                .to_lowercase()
                .parse()
                .unwrap_or_else(|_| serde_json::Value::from(text));
            serde_json::from_value(json).with_context(|| format!("{key}={text}"))
        };
        self.text(key).map(parse).transpose()
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| missing(key))
    }

    /// A float, which may be `inf` or lack a leading zero.
    pub fn float(&self, key: &str) -> Result<f64> {
        let text = self.text(key).ok_or_else(|| missing(key))?;
        text.parse().with_context(|| format!("{key}={text}"))
    }

    /// One number, or several, with or without brackets.
    pub fn list<T: std::str::FromStr<Err: std::error::Error + Send + Sync + 'static>>(
        &self,
        key: &str,
    ) -> Result<Option<Vec<T>>> {
        let parse = |text: &str| {
            let items = text.trim_matches(['[', ']']).split(',').map(|item| item.trim().parse());
            items.collect::<Result<_, _>>().with_context(|| format!("{key}={text}"))
        };
        self.text(key).map(parse).transpose()
    }

    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let text = self.text(key).ok_or_else(|| missing(key))?;
        let found = choices.iter().find(|(name, _)| *name == text).map(|&(_, value)| value);
        found.ok_or_else(|| unknown(key, text, choices.iter().map(|&(name, _)| name)))
    }
}

fn missing(key: &str) -> anyhow::Error {
    anyhow!("the op needs --set {key}=VALUE")
}
