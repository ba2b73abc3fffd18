//! What the driver and a member say to each other, one line of JSON at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use handfast_coordinator::TransactionId;
use serde::{Deserialize, Serialize};

use super::bank::Order;
use super::cluster::Urls;
use super::{Bug, Mode};

/// A member's first line. It holds passwords, which arguments would show to other users.
#[derive(Serialize, Deserialize)]
pub(super) struct Briefing {
    pub(super) urls: Urls,
    pub(super) seed: u64,
    pub(super) mode: Mode,
    pub(super) bug: Option<Bug>,
    /// Otherwise it only recovers for others.
    pub(super) is_worker: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Blow {
    Kill,
    Freeze,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Command {
    Publish(Order),
    LookUp {
        order: i64,
        id: TransactionId,
    },
    Suffer(Affliction),
    /// Drops the afflictions that are still waiting for their moment.
    Disarm,
}

/// A fault that a member brings on itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Affliction {
    /// The next time that it comes to this step.
    AtStep(String, Blow),
    /// Drops the future of an order this long after it is first polled.
    CancelOrder(Duration),
    /// Drops the triggers' futures, and starts them again.
    CancelTriggers,
    Panic,
    ExhaustPool(Duration),
}

/// Who says what became of an order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Voice {
    Commit,
    Callback,
    LookUp,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Event {
    Began {
        order: i64,
        id: TransactionId,
    },
    Claim {
        order: i64,
        voice: Voice,
        has_committed: bool,
    },
    /// The member is done with a command about this order, whatever came of it.
    Done {
        order: i64,
    },
    /// A trigger's transaction has committed. `reached` is the highest plain and joined id credited.
    Handled {
        messages: u64,
        reached: [i64; 2],
    },
    /// These credits were received before their debits could be read.
    Early(Vec<i64>),
    /// How often each step was passed since the last such event.
    Steps(BTreeMap<String, u64>),
    /// Said just before it happens.
    Suffered(Affliction),
}
