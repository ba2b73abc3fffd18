//! What the clients were asked and told, and what happened when.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use handfast_coordinator::TransactionId;
use serde::Serialize;

use super::bank::{JOINED_ONE_IN, Order, Sort, Transfer};
use super::schedule::Fault;
use super::wire::{Affliction, Event, Voice};

#[derive(Clone, Debug, Serialize)]
pub(super) struct OrderHistory {
    pub(super) order: Order,
    pub(super) id: Option<TransactionId>,
    /// Whether each voice said that it had committed.
    pub(super) claims: Vec<(Voice, bool)>,
}

/// The part that the checker reads.
#[derive(Debug, Default, Serialize)]
pub(super) struct History {
    pub(super) seed: u64,
    pub(super) orders: BTreeMap<i64, OrderHistory>,
    /// Credits that were received before their debits could be read.
    pub(super) early: BTreeSet<i64>,
    /// Processes that stopped, or stalled, with no fault to explain it.
    pub(super) breakdowns: Vec<String>,
}

/// The part that paces the run and fills the report. Times count from the start of the faults.
#[derive(Debug, Default)]
pub(super) struct Activity {
    pub(super) faults: Vec<(Duration, Fault)>,
    /// How often each step was passed, and how often a fault struck there.
    pub(super) steps: BTreeMap<String, [u64; 2]>,
    /// Messages handled in each second. A process that is killed may not report its last ones.
    pub(super) handled: Vec<u64>,
    pub(super) last_handled: Duration,
    /// The elder worker's memory in KiB, each second.
    pub(super) memory: Vec<u64>,
    /// The plain and the joined transfers that are accepted and not yet overtaken by a credit.
    awaited: [BTreeSet<i64>; 2],
    reached: [i64; 2],
}

impl History {
    pub(super) fn record(
        &mut self,
        activity: &mut Activity,
        now: Duration,
        member: usize,
        event: Event,
    ) {
        match event {
            Event::Began { order, id } => {
                if let Some(order) = self.orders.get_mut(&order) {
                    order.id = Some(id);
                }
            }
            Event::Claim {
                order,
                voice,
                has_committed,
            } => {
                let Some(order) = self.orders.get_mut(&order) else {
                    return;
                };
                order.claims.push((voice, has_committed));
                if has_committed && voice == Voice::Callback {
                    activity.expect(
                        order
                            .order
                            .transfers
                            .clone()
                            .map(|id| Transfer::of(self.seed, id)),
                    );
                }
            }
            Event::Early(transfers) => self.early.extend(transfers),
            Event::Handled { messages, reached } => activity.count(now, messages, reached),
            Event::Steps(steps) => {
                for (step, passes) in steps {
                    activity.steps.entry(step).or_default()[0] += passes;
                }
            }
            Event::Suffered(affliction) => {
                if let Affliction::AtStep(step, _) = &affliction {
                    activity.steps.entry(step.clone()).or_default()[1] += 1;
                }
                activity
                    .faults
                    .push((now, Fault::Inside(member, affliction)));
            }
            Event::Done { .. } => {}
        }
    }
}

impl Activity {
    pub(super) fn restart_clock(&mut self) {
        self.handled = vec![self.handled.iter().sum()];
        self.last_handled = Duration::ZERO;
        self.memory.clear();
    }

    fn expect(&mut self, transfers: impl Iterator<Item = Transfer>) {
        for transfer in transfers.filter(|transfer| !transfer.is_poison()) {
            let sort = usize::from(transfer.sort == Sort::Joined);
            if transfer.id > self.reached[sort] {
                self.awaited[sort].insert(transfer.id);
            }
        }
    }

    fn count(&mut self, now: Duration, messages: u64, reached: [i64; 2]) {
        let second = now.as_secs() as usize;
        self.handled.resize(self.handled.len().max(second + 1), 0);
        self.handled[second] += messages;
        self.last_handled = now;
        for (sort, id) in reached.into_iter().enumerate() {
            self.reached[sort] = self.reached[sort].max(id);
            self.awaited[sort] = self.awaited[sort].split_off(&(id + 1));
        }
    }

    /// Whether the queues hold less than `least` transfers and a second's work. Keeping them so
    /// makes the end of a run short, on a fast machine or a slow one.
    pub(super) fn has_room(&self, least: usize) -> bool {
        let [plain, joined] = self.awaited.each_ref().map(BTreeSet::len);
        let lately: u64 = self.handled.iter().rev().take(3).sum();
        plain.max(joined * JOINED_ONE_IN as usize) < least + lately as usize / 4
    }
}
