//! Postgres plumbing that the log shares with the participants and the triggers. Applications
//! need none of it.
//!
//! Handfast's own statements use the simple query protocol, with values written as literals.
//! That puts a whole transaction in one round trip, and passes through PgBouncer in transaction
//! mode whatever its support for prepared statements.

mod checks;
mod connections;
mod schema;

use std::time::Duration;

use sqlx::ConnectOptions;
use sqlx::postgres::PgConnectOptions;

pub use checks::{check_grants, check_server};
pub use connections::{Connection, Connections};
pub use schema::Schema;

use crate::Error;

/// Starts a string of statements that run as one transaction, whatever the session's defaults.
pub const READ_COMMITTED: &str = "set transaction isolation level read committed, read write;";

/// Reads a `postgres://` URL. `what` names it in errors, which never quote it.
pub fn parse_url(what: &str, url: &str) -> Result<PgConnectOptions, Error> {
    let url = url.trim();
    let scheme = url
        .split_once("://")
        .map(|(scheme, _)| scheme.to_ascii_lowercase());
    if !matches!(scheme.as_deref(), Some("postgres" | "postgresql")) {
        return Err(Error::Config(format!(
            "{what}: the URL must start with postgres://"
        )));
    }
    let options: PgConnectOptions = url
        .parse()
        .map_err(|error| Error::Config(format!("{what}: the URL is not valid: {error}")))?;
    // PgBouncer refuses extra_float_digits, and Postgres has not needed it since version 12.
    // sqlx's warning about a slow statement would print the messages in it.
    Ok(options.extra_float_digits(None).disable_statement_logging())
}

/// Writes text as a string literal. NUL, which Postgres cannot store, becomes U+FFFD.
pub fn literal(text: &str) -> String {
    let mut literal = String::with_capacity(text.len() + 3);
    literal.push_str("E'");
    for character in text.chars() {
        match character {
            '\\' | '\'' => literal.extend([character; 2]),
            '\0' => literal.push(char::REPLACEMENT_CHARACTER),
            _ => literal.push(character),
        }
    }
    literal.push('\'');
    literal
}

/// Writes a name as a quoted identifier.
pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Writes texts as a `text[]`.
pub fn text_array(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let literals: Vec<_> = texts
        .into_iter()
        .map(|text| literal(text.as_ref()))
        .collect();
    format!("array[{}]::text[]", literals.join(","))
}

/// Writes numbers as a `bigint[]`.
pub fn bigint_array(numbers: impl IntoIterator<Item = i64>) -> String {
    let numbers: Vec<_> = numbers
        .into_iter()
        .map(|number| number.to_string())
        .collect();
    format!("'{{{}}}'::bigint[]", numbers.join(","))
}

/// Writes a duration as an `interval`.
pub fn interval(duration: Duration) -> String {
    format!(
        "interval '{}.{:06} s'",
        duration.as_secs(),
        duration.subsec_micros()
    )
}
