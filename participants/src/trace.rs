//! W3C trace context, carried in the message properties `traceparent` and `tracestate`.

use crate::Message;

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";
const PARENT_BYTES: usize = 55;
/// The most that the standard asks anyone to pass on.
const MAX_BYTES: usize = 512;

tokio::task_local! {
    static CURRENT: Option<TraceContext>;
}

/// The distributed trace that some work belongs to.
///
/// A trigger passes each message's context on, unchanged, to whatever its handler sends. A message
/// that already has a `traceparent` keeps it, which is how a tracer names a span of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceContext {
    parent: String,
    state: Option<String>,
}

impl TraceContext {
    /// Reads the two headers. Gives `None` if `traceparent` is malformed.
    pub fn parse(traceparent: &str, tracestate: Option<&str>) -> Option<Self> {
        let is_sane = |text: &&str| {
            text.len() <= MAX_BYTES && text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        };
        let parent = Some(traceparent.trim()).filter(is_sane)?;
        let fields: Vec<_> = parent.split('-').collect();
        let [version, trace_id, parent_id, flags, ..] = fields[..] else {
            return None;
        };
        let is_hex = |text: &str, digits| {
            text.len() == digits
                && text
                    .bytes()
                    .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        };
        let is_id =
            |text: &str, digits| is_hex(text, digits) && text.bytes().any(|byte| byte != b'0');
        // Later versions may add fields.
        let is_version = is_hex(version, 2)
            && version != "ff"
            && (version != "00" || parent.len() == PARENT_BYTES);
        (is_version && is_id(trace_id, 32) && is_id(parent_id, 16) && is_hex(flags, 2)).then(|| {
            Self {
                parent: parent.to_owned(),
                state: tracestate.filter(is_sane).map(str::to_owned),
            }
        })
    }

    /// The context that a message carries.
    pub fn of(message: &Message) -> Option<Self> {
        let property = |name| message.properties.get(name)?.as_str();
        Self::parse(property(PARENT)?, property(STATE))
    }

    /// The `traceparent` header.
    pub fn traceparent(&self) -> &str {
        &self.parent
    }

    /// The `tracestate` header.
    pub fn tracestate(&self) -> Option<&str> {
        self.state.as_deref()
    }

    /// Runs `work` so that each message which it sends carries `context`. Tasks that it spawns
    /// do not inherit that.
    pub fn scope<F: Future>(context: Option<Self>, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(context, work)
    }

    pub(crate) fn stamp(message: &mut Message) {
        let properties = &mut message.properties;
        if let Ok(Some(current)) = CURRENT.try_with(Clone::clone)
            && !properties.contains_key(PARENT)
        {
            properties.insert(PARENT.into(), current.parent.into());
            properties.extend(current.state.map(|state| (STATE.into(), state.into())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::TraceContext;

    #[test]
    fn only_a_well_formed_traceparent_is_passed_on() {
        let good = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        let parse = |text: &str| TraceContext::parse(text, Some("a=\u{1b}"));
        assert_eq!(parse(good).unwrap().tracestate(), None);
        assert!(parse(&format!("01{}-more", &good[2..])).is_some());
        for bad in [
            String::new(),
            good.to_uppercase(),
            format!("{good}-more"),
            format!("ff{}", &good[2..]),
            good.replace("b7ad6b7169203331", "0000000000000000"),
        ] {
            assert_eq!(parse(&bad), None, "{bad}");
        }
    }
}
