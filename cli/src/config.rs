//! `handfast.toml`. Errors name a line and a key but never quote a value, which may hold a password.

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::exit::Failure;

const MAX_FILE_BYTES: u64 = 1 << 20;
const EXAMPLE: &str = r#"    log = "postgres://user:${PASSWORD}@host/database"
    [resources]
    mq = "postgres://user:${PASSWORD}@host/database""#;

/// The file's settings, with variables expanded. It has no `Debug`, so that no URL gets printed.
pub struct Config {
    pub log: Setting,
    pub schema: Option<Setting>,
    pub service: Option<Setting>,
    pub resources: Vec<Setting>,
}

/// One `key = "value"`.
pub struct Setting {
    pub key: String,
    pub value: String,
    place: String,
}

impl Setting {
    /// A failure that points at this setting.
    pub fn mistake(&self, problem: impl std::fmt::Display) -> Failure {
        Failure::usage(format!("{}: {problem}", self.place))
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Failure> {
        let name = path.display().to_string();
        let mut text = String::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| {
                Failure::usage(format!(
                    "cannot read {name}: {error}\n\
                     --config names the configuration, a UTF-8 file such as:\n{EXAMPLE}"
                ))
            })?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(Failure::usage(format!("{name} is larger than 1 MiB")));
        }
        Source {
            name: &name,
            text: text.trim_start_matches('\u{feff}'),
        }
        .parse()
    }
}

struct Source<'a> {
    name: &'a str,
    text: &'a str,
}

impl Source<'_> {
    fn parse(&self) -> Result<Config, Failure> {
        let table = DeTable::parse(self.text)
            .map_err(|error| self.mistake(error.span().unwrap_or_default(), error.message()))?;
        let (mut log, mut schema, mut service, mut resources) = (None, None, None, Vec::new());
        for (key, value) in table.get_ref() {
            let slot = match (key.get_ref().to_lowercase().as_str(), value.get_ref()) {
                ("log", _) => &mut log,
                ("schema", _) => &mut schema,
                ("service", _) => &mut service,
                ("resources", DeValue::Table(table)) => {
                    for (name, url) in table {
                        resources.push(self.setting(name.get_ref(), url)?);
                    }
                    continue;
                }
                ("resources", _) => {
                    return Err(self.mistake(key.span(), "expected a [resources] table"));
                }
                _ => {
                    let problem = "unknown key; expected log, schema, service or [resources]";
                    return Err(self.mistake(key.span(), problem));
                }
            };
            if slot.replace(self.setting(key.get_ref(), value)?).is_some() {
                return Err(self.mistake(key.span(), "duplicate key"));
            }
        }
        let log = log.ok_or_else(|| {
            let name = self.name;
            Failure::usage(format!(
                "{name}: `log` is missing; it goes above [resources]:\n{EXAMPLE}"
            ))
        })?;
        Ok(Config {
            log,
            schema,
            service,
            resources,
        })
    }

    fn setting(&self, key: &str, value: &Spanned<DeValue>) -> Result<Setting, Failure> {
        let place = format!("{}, key `{key}`", self.line(value.span().start).0);
        let expanded = match value.get_ref().as_str() {
            Some(text) => expand(text.trim(), |name| std::env::var(name).ok()),
            None => Err("expected a string in quotes".to_owned()),
        };
        Ok(Setting {
            key: key.to_owned(),
            value: expanded.map_err(|problem| Failure::usage(format!("{place}: {problem}")))?,
            place,
        })
    }

    /// For mistakes found before there is a key to name: it is read off the line.
    fn mistake(&self, span: Range<usize>, problem: &str) -> Failure {
        let (place, line) = self.line(span.start);
        let key = line.split('=').next().unwrap_or_default();
        let key = key.trim().trim_matches(['[', ']']);
        Failure::usage(if is_word(key) && line.contains(['=', '[']) {
            format!("{place}, key `{key}`: {problem}")
        } else {
            format!("{place}: {problem}")
        })
    }

    /// How to refer to the line that holds `offset`, and its text.
    fn line(&self, offset: usize) -> (String, &str) {
        let before = self.text.bytes().take(offset);
        let index = before.filter(|&byte| byte == b'\n').count();
        let place = format!("{}, line {}", self.name, index + 1);
        (place, self.text.lines().nth(index).unwrap_or_default())
    }
}

fn is_word(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    !text.is_empty() && text.chars().all(is_allowed)
}

/// Replaces each `${NAME}`. What a variable holds is never expanded in turn.
fn expand(mut rest: &str, variable: impl Fn(&str) -> Option<String>) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        let (name, after) = after
            .split_once('}')
            .filter(|(name, _)| is_word(name))
            .ok_or("`${` must be followed by a variable's name and `}`")?;
        let value =
            variable(name).ok_or_else(|| format!("the environment variable {name} is not set"))?;
        expanded += before;
        let is_password = after.starts_with('@') && expanded.contains("://");
        for c in value.chars() {
            // Left as they are, these would end the password, and the rest would pass for a host.
            if is_password && "/?#@\\".contains(c) {
                expanded += &format!("%{:02X}", u32::from(c));
            } else {
                expanded.push(c);
            }
        }
        rest = after;
    }
    Ok(expanded + rest)
}

#[cfg(test)]
mod tests {
    use super::expand;

    #[test]
    fn a_variable_is_text_and_a_password_stays_a_password() {
        let expand = |text| expand(text, |_| Some("a/b@${C}\"".into()));
        assert_eq!(expand("$x ${A}").unwrap(), "$x a/b@${C}\"");
        assert_eq!(
            expand("postgres://u:${A}@h/d").unwrap(),
            "postgres://u:a%2Fb%40${C}\"@h/d"
        );
        assert!(expand("${A").is_err());
    }
}
