//! The coordinator's metrics. docs/operating.md lists them, and dashboards rely on their names.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use metrics::{counter, gauge, histogram};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Span;

use crate::TransactionId;
use crate::protocol::Step;

pub(crate) fn note_outcome(transaction: &Span, outcome: &'static str) {
    transaction.record("outcome", outcome);
    counter!("handfast_transactions_total", "outcome" => outcome).increment(1);
}

pub(crate) fn note_phase(phase: &'static str, began_at: Instant) {
    histogram!("handfast_phase_seconds", "phase" => phase).record(began_at.elapsed());
}

pub(crate) fn phase_of(step: &Step) -> &'static str {
    match step {
        Step::Survey(_) | Step::Prepare(_) => "prepare",
        Step::CommitOnePhase(_) => "one_phase",
        Step::CommitWithDecision(_) => "last_resource",
        Step::WriteCommit => "log_write",
        Step::Settle(_) | Step::Finish(_) | Step::GiveUp => "settle",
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
