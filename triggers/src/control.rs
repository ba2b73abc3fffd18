//! What a trigger's workers, its upkeep and its handle tell each other.

use std::collections::BTreeMap;
use std::ops::AddAssign;

/// What a trigger is doing in this process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It takes messages.
    Running,
    /// It is serial, and waits for another replica to stop.
    Standby,
    /// It takes no messages, for this reason: an outage, retries that ran out, or a request.
    Suspended(String),
    /// A mistake in the set-up stopped it for good. Its messages stay with the broker.
    Failed(String),
    /// It was shut down, or has drained its sources.
    Stopped,
}

/// What a trigger has done in this process. A message is counted once its transaction commits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Messages that were handled, or stored in a join.
    pub handled: u64,
    /// Messages that were dead-lettered.
    pub dead_lettered: u64,
    /// Messages dropped by a catch handler, by an Only one join, or as unmatched.
    pub discarded: u64,
    /// Messages dropped as duplicates.
    pub duplicates: u64,
    /// Attempts after a message's first.
    pub retries: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.handled += more.handled;
        self.dead_lettered += more.dead_lettered;
        self.discarded += more.discarded;
        self.duplicates += more.duplicates;
        self.retries += more.retries;
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Running,
    /// Until the application resumes it.
    Suspended(&'static str),
    /// Until the resource monitor or the application resumes it.
    Exhausted(String),
    Stopping,
}

#[derive(Debug)]
pub(crate) struct Control {
    pub(crate) phase: Phase,
    /// Always true, unless the trigger is serial.
    pub(crate) has_turn: bool,
    /// The incarnations that have run this serial trigger.
    pub(crate) past_owners: Vec<i64>,
    /// How many workers may hold a consumer or a message.
    pub(crate) busy: usize,
    /// What each worker that is waiting out an outage has met.
    pub(crate) outages: BTreeMap<usize, String>,
    pub(crate) failure: Option<String>,
    pub(crate) is_finished: bool,
}

impl Control {
    pub(crate) fn new(is_enabled: bool, is_serial: bool) -> Self {
        Self {
            phase: if is_enabled {
                Phase::Running
            } else {
                Phase::Suspended("it is disabled")
            },
            has_turn: !is_serial,
            past_owners: Vec::new(),
            busy: 0,
            outages: BTreeMap::new(),
            failure: None,
            is_finished: false,
        }
    }

    pub(crate) fn may_work(&self) -> bool {
        self.phase == Phase::Running && self.has_turn
    }

    /// A trigger that is stopping stays so.
    pub(crate) fn enter(&mut self, phase: Phase) {
        if self.phase != Phase::Stopping {
            self.phase = phase;
        }
    }

    pub(crate) fn status(&self) -> Status {
        match (&self.failure, &self.phase, self.outages.values().next()) {
            (Some(cause), ..) => Status::Failed(cause.clone()),
            (_, Phase::Stopping, _) => Status::Stopped,
            (_, Phase::Suspended(reason), _) => Status::Suspended((*reason).to_owned()),
            (_, Phase::Exhausted(fault), _) => {
                Status::Suspended(format!("retries ran out: {fault}"))
            }
            (.., Some(outage)) => Status::Suspended(format!("outage: {outage}")),
            _ if self.has_turn => Status::Running,
            _ => Status::Standby,
        }
    }
}
