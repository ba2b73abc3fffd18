//! The names under which Postgres holds prepared branches. This is a stored format.
//!
//! Handfast's own read `handfast:LOG.TRANSACTION:RESOURCE`, so that a DBA can tell them from
//! `pg_prepared_xacts` alone. Other xids are spelled as the JDBC driver spells them.

use base64::prelude::{BASE64_STANDARD, Engine};
use handfast_coordinator::Xid;
use handfast_coordinator::participant::PreparedId;

const PREFIX: &str = "handfast:";

pub(super) fn spell(xid: &Xid) -> String {
    let (global_id, qualifier) = (xid.global_id(), xid.qualifier());
    if xid.origin().is_some() && qualifier.iter().all(u8::is_ascii_graphic) {
        let text = String::from_utf8_lossy;
        format!("{PREFIX}{}:{}", text(global_id), text(qualifier))
    } else {
        let base64 = |part| BASE64_STANDARD.encode(part);
        format!(
            "{}_{}_{}",
            xid.format_id(),
            base64(global_id),
            base64(qualifier)
        )
    }
}

pub(super) fn read(gid: String) -> PreparedId {
    // A name that would be spelled differently could not be finished through its xid.
    match parse(&gid).filter(|xid| spell(xid) == gid) {
        Some(xid) => PreparedId::Xid(xid),
        None => PreparedId::Plain(gid),
    }
}

fn parse(gid: &str) -> Option<Xid> {
    if let Some(ours) = gid.strip_prefix(PREFIX) {
        let (global_id, qualifier) = ours.split_once(':')?;
        return Xid::new(
            Xid::HANDFAST_FORMAT_ID,
            global_id.as_bytes(),
            qualifier.as_bytes(),
        );
    }
    let (format_id, parts) = gid.split_once('_')?;
    let (global_id, qualifier) = parts.split_once('_')?;
    let bytes = |part| BASE64_STANDARD.decode(part).ok();
    Xid::new(
        format_id.parse().ok()?,
        &bytes(global_id)?,
        &bytes(qualifier)?,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn xids_are_recognised_and_other_names_stay_plain() {
        let xid = |gid: &str| match read(gid.to_owned()) {
            PreparedId::Xid(xid) => Some(xid),
            PreparedId::Plain(_) => None,
        };
        let ours = xid("handfast:00000000000000ab.7-3f9c0a7be2d14c55:orders").unwrap();
        assert_eq!(ours.origin().unwrap().1.to_string(), "7-3f9c0a7be2d14c55");
        assert_eq!(xid("131077_AAE=_Ag=="), Xid::new(131_077, &[0, 1], &[2]));
        for plain in ["", "pg_gid_1_2", "handfast:mine:orders", "01_AAE=_Ag=="] {
            assert_eq!(xid(plain), None, "{plain}");
        }
    }
}
