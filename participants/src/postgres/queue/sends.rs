//! Messages as the arguments of the SQL procedure `send`.

use std::fmt::{Display, Write};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::stored;
use crate::{Destination, Message};

/// More than the statements that follow a send take.
const ROOM_TO_END: usize = 1024;

#[derive(Default)]
pub(super) struct Sends {
    /// One element for each message.
    columns: [ArrayLiteral; 8],
    packed: Vec<u8>,
}

impl Sends {
    pub(super) fn push(&mut self, to: &Destination, message: &Message) -> serde_json::Result<()> {
        let (headers, body) = stored::encode(message)?;
        let [
            destinations,
            priorities,
            groups,
            delays,
            expiries,
            starts,
            header_sizes,
            body_sizes,
        ] = &mut self.columns;
        let delay = message.delay.filter(|delay| !delay.is_zero());
        destinations.push(Some(to));
        priorities.push(Some(message.priority));
        groups.push(message.group.as_ref().map(|it| BASE64_STANDARD.encode(it)));
        delays.push(delay.map(|delay| delay.as_millis()));
        expiries.push(message.expires_at.map(stored::expiry_millis));
        starts.push(Some(self.packed.len()));
        header_sizes.push(Some(headers.len()));
        body_sizes.push(Some(body.len()));
        self.packed.extend_from_slice(&headers);
        self.packed.extend_from_slice(&body);
        Ok(())
    }

    /// In bytes, and 0 only if there is no message.
    pub(super) fn size(&self) -> usize {
        let columns = self.columns.iter().map(|column| column.elements.len());
        self.packed.len() + columns.sum::<usize>()
    }

    /// Appends to `sql`, since the arguments can be too large to copy again.
    pub(super) fn write_arguments(self, sql: &mut String) {
        sql.reserve(self.size() * 4 / 3 + ROOM_TO_END);
        for column in self.columns {
            sql.push_str(&column.finish());
            sql.push(',');
        }
        sql.push('\'');
        BASE64_STANDARD.encode_string(self.packed, sql);
        sql.push('\'');
    }
}

/// An array without its trailing nulls. The elements need no escaping: they are numbers, base64,
/// and names that have been validated.
#[derive(Default)]
pub(super) struct ArrayLiteral {
    elements: String,
    nulls: usize,
}

impl ArrayLiteral {
    pub(super) fn push(&mut self, element: Option<impl Display>) {
        let Some(element) = element else {
            self.nulls += 1;
            return;
        };
        (0..std::mem::take(&mut self.nulls)).for_each(|_| self.elements.push_str(",null"));
        // Writing to a string cannot fail.
        let _ = write!(self.elements, ",\"{element}\"");
    }

    pub(super) fn finish(self) -> String {
        format!("'{{{}}}'", self.elements.trim_start_matches(','))
    }
}
