//! What a trigger's tasks share.

use std::fmt::Display;

use handfast_coordinator::Coordinator;
use parking_lot::Mutex;
use tokio::sync::{RwLock, watch};

use crate::Counts;
use crate::control::{Control, Phase};
use crate::settings::Settings;
use crate::state::State;

pub(crate) struct Runtime {
    pub(crate) settings: Settings,
    pub(crate) coordinator: Coordinator,
    pub(crate) state: State,
    pub(crate) control: watch::Sender<Control>,
    pub(crate) counts: Mutex<Counts>,
    /// Shared by running handlers, and held exclusively by one that must run alone.
    pub(crate) floor: RwLock<()>,
}

impl Runtime {
    pub(crate) fn name(&self) -> &str {
        &self.settings.name
    }

    pub(crate) fn count(&self, counts: Counts) {
        *self.counts.lock() += counts;
        crate::telemetry::note_counts(self.name(), counts);
    }

    pub(crate) async fn until(&self, condition: impl FnMut(&Control) -> bool) {
        // The sender is ours, so the channel cannot close.
        let _ = self.control.subscribe().wait_for(condition).await;
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.control.send_modify(|control| control.enter(phase));
    }

    /// Stops the trigger for good.
    pub(crate) fn fail(&self, cause: impl Display) {
        self.control.send_modify(|control| {
            control.enter(Phase::Stopping);
            if control.failure.is_none() {
                let cause = cause.to_string();
                tracing::error!(trigger = self.name(), cause, "the trigger stops");
                control.failure = Some(cause);
            }
        });
    }

    pub(crate) fn begin_outage(&self, worker: usize, cause: String) {
        self.control.send_modify(|control| {
            if control.outages.is_empty() {
                let trigger = self.name();
                tracing::warn!(trigger, cause, "suspended until the outage is over");
            }
            control.outages.insert(worker, cause);
        });
    }

    pub(crate) fn end_outage(&self, worker: usize) {
        self.control.send_if_modified(|control| {
            let had_one = control.outages.remove(&worker).is_some();
            if had_one && control.outages.is_empty() && control.may_work() {
                tracing::info!(trigger = self.name(), "the outage is over");
            }
            had_one
        });
    }
}
