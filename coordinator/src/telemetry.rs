//! The coordinator's metrics. docs/operating.md lists them, and dashboards rely on their names.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use metrics::{counter, gauge};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::TransactionId;
use crate::protocol::Step;

/// These are macros because a metric whose labels are literals allocates nothing.
macro_rules! note_outcome {
    ($transaction:expr, $outcome:literal) => {{
        $transaction.record("outcome", $outcome);
        metrics::counter!("handfast_transactions_total", "outcome" => $outcome).increment(1);
    }};
}

macro_rules! note_phase {
    ($phase:literal, $began_at:expr) => {
        metrics::histogram!("handfast_phase_seconds", "phase" => $phase).record($began_at.elapsed())
    };
}

pub(crate) use {note_outcome, note_phase};

pub(crate) fn note_step(step: &Step, began_at: Instant) {
    match step {
        Step::Survey(_) | Step::Prepare(_) => note_phase!("prepare", began_at),
        Step::CommitOnePhase(_) => note_phase!("one_phase", began_at),
        Step::CommitWithDecision(_) => note_phase!("last_resource", began_at),
        Step::WriteCommit => note_phase!("log_write", began_at),
        Step::Settle(_) | Step::Finish(_) | Step::GiveUp => note_phase!("settle", began_at),
    }
}

pub(crate) fn note_retry() {
    counter!("handfast_transaction_retries_total").increment(1);
}

pub(crate) fn note_recovered(outcome: &'static str, branches: u64) {
    counter!("handfast_recovered_branches_total", "outcome" => outcome).increment(branches);
}

pub(crate) fn note_heuristic() {
    counter!("handfast_heuristics_total").increment(1);
}

pub(crate) fn note_resource(name: &str, is_up: bool) {
    gauge!("handfast_resource_up", "resource" => name.to_owned()).set(u8::from(is_up));
}

pub(crate) fn note_log(service: &Arc<str>, is_up: bool) {
    gauge!("handfast_log_up", "service" => service.clone()).set(u8::from(is_up));
}

/// When a sweep first found each transaction unresolved.
#[derive(Default)]
pub(crate) struct Backlog(Mutex<HashMap<TransactionId, Instant>>);

impl Backlog {
    pub(crate) fn note(&self, service: &Arc<str>, unresolved: &HashSet<TransactionId>) {
        let (mut since, now) = (self.0.lock(), Instant::now());
        let first_seen = |id: &TransactionId| (*id, since.get(id).copied().unwrap_or(now));
        *since = unresolved.iter().map(first_seen).collect();
        let oldest = since.values().min().copied().unwrap_or(now);
        let labels = [("service", service.clone())];
        gauge!("handfast_in_doubt_transactions", &labels).set(since.len() as f64);
        gauge!("handfast_in_doubt_oldest_seconds", &labels).set(now - oldest);
    }
}
