//! Identifiers of logs, processes, transactions and branches.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Error;

/// The random id of one decision log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LogId(pub(crate) u64);

impl fmt::Display for LogId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The id of a global transaction, written `SEQUENCE-INCARNATION`, as in `4711-3f9c0a7be2d14c55`.
///
/// The incarnation is the random id that a coordinator takes each time it starts.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct TransactionId {
    pub(crate) incarnation: i64,
    pub(crate) sequence: i64,
}

impl TransactionId {
    /// Which start of which coordinator ran the transaction.
    pub fn incarnation(&self) -> i64 {
        self.incarnation
    }
}

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:016x}", self.sequence, self.incarnation)
    }
}

impl fmt::Debug for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for TransactionId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (sequence, incarnation) = text.trim().split_once('-')?;
            let id = Self {
                sequence: sequence.parse().ok()?,
                incarnation: i64::from_str_radix(incarnation, 16).ok()?,
            };
            (incarnation.len() == 16 && id.incarnation >= 0).then_some(id)
        };
        parse().ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not a transaction id; one looks like 4711-3f9c0a7be2d14c55"
            ))
        })
    }
}

impl From<TransactionId> for String {
    fn from(id: TransactionId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for TransactionId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

/// An X/Open XA transaction branch identifier.
///
/// In Handfast's own xids both parts are ASCII: the global id is `LOG.TRANSACTION`, and the
/// branch qualifier is the resource's name.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Xid {
    format_id: i32,
    global_id: Arc<[u8]>,
    qualifier: Arc<[u8]>,
}

impl Xid {
    /// The format id of Handfast's own xids: "HFST" in ASCII.
    pub const HANDFAST_FORMAT_ID: i32 = 0x4846_5354;

    /// The most bytes that XA allows in the global id, and in the branch qualifier.
    pub const MAX_PART_BYTES: usize = 64;

    /// Makes an xid from its parts. Gives `None` if a part is longer than XA allows.
    pub fn new(format_id: i32, global_id: &[u8], qualifier: &[u8]) -> Option<Self> {
        (global_id.len().max(qualifier.len()) <= Self::MAX_PART_BYTES).then(|| Self {
            format_id,
            global_id: global_id.into(),
            qualifier: qualifier.into(),
        })
    }

    pub(crate) fn of_branch(log: LogId, id: TransactionId, resource: &str) -> Self {
        Self {
            format_id: Self::HANDFAST_FORMAT_ID,
            global_id: format!("{log}.{id}").into_bytes().into(),
            qualifier: resource.as_bytes().into(),
        }
    }

    /// The xid of the same transaction's branch on another resource.
    pub(crate) fn sibling(&self, resource: &str) -> Self {
        Self {
            format_id: self.format_id,
            global_id: self.global_id.clone(),
            qualifier: resource.as_bytes().into(),
        }
    }

    /// Tells which transaction manager's format the two parts are in.
    pub fn format_id(&self) -> i32 {
        self.format_id
    }

    /// The part that all branches of a transaction share (XA's `gtrid`).
    pub fn global_id(&self) -> &[u8] {
        &self.global_id
    }

    /// The part that tells the branches apart (XA's `bqual`).
    pub fn qualifier(&self) -> &[u8] {
        &self.qualifier
    }

    /// The log and the transaction that this branch belongs to, if Handfast made it.
    pub fn origin(&self) -> Option<(LogId, TransactionId)> {
        let text = str::from_utf8(&self.global_id).ok()?;
        let (log, id) = text.split_once('.')?;
        let (log, id) = (LogId(u64::from_str_radix(log, 16).ok()?), id.parse().ok()?);
        // Only the exact spelling is ours: "+1" and "01" parse too.
        (self.format_id == Self::HANDFAST_FORMAT_ID && text == format!("{log}.{id}"))
            .then_some((log, id))
    }
}

impl fmt::Display for Xid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (global_id, qualifier) = (self.global_id.escape_ascii(), self.qualifier.escape_ascii());
        write!(f, "{}:{global_id}:{qualifier}", self.format_id)
    }
}

impl fmt::Debug for Xid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_of_an_xid_is_fixed() {
        let id: TransactionId = "4711-3f9c0a7be2d14c55".parse().unwrap();
        let xid = Xid::of_branch(LogId(0xab), id, "orders");
        assert_eq!(
            xid.to_string(),
            "1212568404:00000000000000ab.4711-3f9c0a7be2d14c55:orders"
        );
        assert_eq!(xid.origin(), Some((LogId(0xab), id)));
    }

    #[test]
    fn the_longest_global_id_fits() {
        let id = TransactionId {
            incarnation: i64::MAX,
            sequence: i64::MAX,
        };
        assert!(Xid::of_branch(LogId(u64::MAX), id, "r").global_id().len() <= Xid::MAX_PART_BYTES);
    }

    #[test]
    fn lookalikes_are_not_ours() {
        for (format_id, global_id) in [
            (131_077, "00000000000000ab.1-3f9c0a7be2d14c55"),
            (
                Xid::HANDFAST_FORMAT_ID,
                "00000000000000ab.01-3f9c0a7be2d14c55",
            ),
            (Xid::HANDFAST_FORMAT_ID, "ab.1-3f9c0a7be2d14c55"),
            (Xid::HANDFAST_FORMAT_ID, ""),
        ] {
            let xid = Xid::new(format_id, global_id.as_bytes(), b"orders").unwrap();
            assert_eq!(xid.origin(), None, "{xid}");
        }
    }
}
