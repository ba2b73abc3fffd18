//! The triggers' spans and metrics. docs/operating.md lists them.

use handfast_coordinator::Transaction;
use handfast_participants::TraceContext;
use metrics::counter;
use tracing::Instrument;

use crate::{Counts, Received};

/// Runs user code for one delivery, or with `None` for a batch, inside its span and its trace.
pub(crate) fn traced<F: Future>(
    tx: &Transaction,
    received: Option<&Received>,
    work: F,
) -> impl Future<Output = F::Output> + use<F> {
    let context = received.and_then(|received| TraceContext::of(received.message()));
    let span = tracing::info_span!(
        parent: tx.span(),
        "delivery",
        source = received.map(|received| tracing::field::display(received.source())),
        message_id = received.and_then(|received| received.message().id.as_deref()),
        attempt = received.map(|received| received.attempt),
        traceparent = context.as_ref().map(TraceContext::traceparent),
    );
    TraceContext::scope(context, work.instrument(span))
}

pub(crate) fn note_counts(trigger: &str, counts: Counts) {
    for (name, count) in [
        ("handfast_messages_handled_total", counts.handled),
        ("handfast_dead_letters_total", counts.dead_lettered),
        ("handfast_messages_discarded_total", counts.discarded),
        ("handfast_duplicates_total", counts.duplicates),
        ("handfast_message_retries_total", counts.retries),
    ] {
        if count > 0 {
            counter!(name, "trigger" => trigger.to_owned()).increment(count);
        }
    }
}
