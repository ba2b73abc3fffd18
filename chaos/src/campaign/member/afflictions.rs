//! The faults that a member brings on itself, each at the moment that it waits for.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::super::bank::Bank;
use super::super::wire::{Affliction, Blow, Event};
use super::tell;
use crate::steps::{Hook, Step};

const STEPS_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Afflictions {
    armed: Mutex<Vec<Affliction>>,
    cancel_triggers: Notify,
    steps: Mutex<HashMap<Step, u64>>,
}

impl Afflictions {
    pub(super) async fn suffer(&self, affliction: Affliction, bank: &Bank) {
        match affliction {
            Affliction::CancelTriggers => self.cancel_triggers.notify_one(),
            Affliction::ExhaustPool(duration) => {
                if tokio::time::timeout(duration, bank.hog_pool())
                    .await
                    .is_err()
                {
                    tell(Event::Suffered(affliction));
                }
            }
            _ => self.armed.lock().push(affliction),
        }
    }

    /// Disarms and returns the first that is due.
    pub(super) fn take(&self, is_due: impl Fn(&Affliction) -> bool) -> Option<Affliction> {
        let mut armed = self.armed.lock();
        let place = armed.iter().position(is_due)?;
        Some(armed.remove(place))
    }

    pub(super) fn arm(&self, affliction: Affliction) {
        self.armed.lock().push(affliction);
    }

    pub(super) fn disarm(&self) {
        self.armed.lock().clear();
    }

    pub(super) async fn triggers_cancelled(&self) {
        self.cancel_triggers.notified().await;
        tell(Event::Suffered(Affliction::CancelTriggers));
    }

    pub(super) fn hook(self: &Arc<Self>) -> Hook {
        let afflictions = self.clone();
        Hook::new(move |step| {
            afflictions.pass(step);
            async {}
        })
    }

    fn pass(&self, step: Step) {
        let due = self
            .take(|armed| matches!(armed, Affliction::AtStep(at, _) if *at == step.to_string()));
        *self.steps.lock().entry(step).or_default() += 1;
        if let Some(affliction @ Affliction::AtStep(_, blow)) = due {
            self.tell_steps();
            tell(Event::Suffered(affliction));
            // A process can always signal itself.
            let _ = raise(blow.signal());
        }
    }

    pub(super) async fn keep_telling_steps(&self) {
        loop {
            tokio::time::sleep(STEPS_INTERVAL).await;
            self.tell_steps();
        }
    }

    fn tell_steps(&self) {
        let steps = std::mem::take(&mut *self.steps.lock()).into_iter();
        tell(Event::Steps(
            steps
                .map(|(step, count)| (step.to_string(), count))
                .collect(),
        ));
    }
}

impl Blow {
    pub(in crate::campaign) fn signal(self) -> Signal {
        match self {
            Self::Kill => Signal::SIGKILL,
            Self::Freeze => Signal::SIGSTOP,
        }
    }
}
