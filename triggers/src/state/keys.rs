//! Keys in the form in which a history stores them.

use std::collections::{BTreeMap, HashSet};

use sha2::{Digest, Sha256};
use sqlx::Row;
use sqlx::postgres::PgRow;

/// Distinct keys, by their SHA-256 in hex. They are in the order of those hashes, so that batches
/// which share keys do not deadlock.
pub(crate) struct Keys<'k>(BTreeMap<String, &'k [u8]>);

impl<'k> FromIterator<&'k [u8]> for Keys<'k> {
    fn from_iter<I: IntoIterator<Item = &'k [u8]>>(keys: I) -> Self {
        let hashed = |key| (hex::encode(Sha256::digest(key)), key);
        Self(keys.into_iter().map(hashed).collect())
    }
}

impl<'k> Keys<'k> {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The hashes, as a SQL array of text.
    pub(super) fn literal(&self) -> String {
        let hashes: Vec<_> = self.0.keys().map(String::as_str).collect();
        format!("'{{{}}}'::text[]", hashes.join(","))
    }

    /// Those whose hashes are in the first column of `rows`.
    pub(crate) fn among(&self, rows: &[PgRow]) -> sqlx::Result<HashSet<&'k [u8]>> {
        let key_in = |row: &PgRow| {
            let key = self.0.get(row.try_get::<&str, _>(0)?);
            key.copied().ok_or(sqlx::Error::RowNotFound)
        };
        rows.iter().map(key_in).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_stored_as_their_sha256_once_each_and_in_order() {
        let keys = Keys::from_iter([b"".as_slice(), b"abc", b""]);
        assert_eq!(
            keys.literal(),
            "'{ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad,\
             e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855}'::text[]"
        );
    }
}
