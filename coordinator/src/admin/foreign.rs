//! Naming the branches of other transaction managers.

use sha2::{Digest, Sha256};

use crate::participant::PreparedId;

/// The id under which a branch is listed. Branches of one transaction share it.
///
/// Foreign names are arbitrary bytes with long common prefixes. A digest is safe to paste into a
/// shell, and a few characters of it are unambiguous.
pub(super) fn case_id(server: &str, branch: &PreparedId) -> String {
    let (scope, name) = match branch {
        PreparedId::Xid(xid) => match xid.origin() {
            Some((_, id)) => return id.to_string(),
            None => (format!("xid {} ", xid.format_id()), xid.global_id()),
        },
        // The same plain name on two servers need not be one transaction.
        PreparedId::Plain(name) => (format!("plain {server} "), name.as_bytes()),
    };
    let digest = Sha256::new().chain_update(scope).chain_update(name);
    format!("x-{}", hex::encode(&digest.finalize()[..8]))
}

pub(super) fn manager(branch: &PreparedId) -> String {
    match branch {
        PreparedId::Xid(xid) => match (xid.origin(), xid.format_id()) {
            (Some((log, _)), _) => format!("Handfast log {log}"),
            (_, 131_072 | 131_077 | 131_080) => "Narayana".into(),
            (_, 0x4154_4F4D) => "Atomikos".into(),
            (_, 0x4274_6E78) => "Bitronix".into(),
            (_, format_id) => format!("XA format {format_id}"),
        },
        PreparedId::Plain(name) if name.starts_with("pg_gid_") => "logical replication".into(),
        PreparedId::Plain(_) => "plain gid".into(),
    }
}

pub(super) fn name(branch: &PreparedId) -> String {
    match branch {
        PreparedId::Xid(xid) => xid.to_string(),
        PreparedId::Plain(name) => name.clone(),
    }
}
