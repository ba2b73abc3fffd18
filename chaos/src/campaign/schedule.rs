//! Which fault strikes when. It depends on the seed and the pair alone.
//!
//! Faults are dealt from a shuffled deck that holds every kind, so a short run meets them all.

use std::ops::Range;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use super::bank::{BROKER, DATABASE};
use super::cluster::{Kind, Role, layout};
use super::crew::{ELDER, MEMBERS, RECOVERER};
use super::wire::{Affliction, Blow};
use super::{BrokerKind, Bug, Campaign, DatabaseKind};
use crate::steps::{Call, Moment, Step};

const GAP_MILLIS: Range<u64> = 50..1100;
/// The extra gap after a server goes down, so that the next faults meet some traffic.
const OUTAGE_GAP: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Signal(usize, Blow),
    Inside(usize, Affliction),
    Crash(Role, Duration),
    FailOver(Role),
    /// On one member's link to a server, for this long.
    Link(usize, Role, LinkFault, Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LinkFault {
    Reset,
    BlackHole,
    Delay(Duration),
    LoseReply(&'static str),
    Late(&'static str),
}

impl Fault {
    /// The name under which it is counted.
    pub(super) fn name(&self) -> String {
        let signal = |member: &usize, blow: &Blow| {
            let victim = if *member == RECOVERER {
                "recoverer"
            } else {
                "worker"
            };
            match blow {
                Blow::Kill => format!("kill {victim}"),
                Blow::Freeze => format!("freeze {victim}"),
            }
        };
        match self {
            Self::Signal(member, blow) => signal(member, blow),
            Self::Inside(member, Affliction::AtStep(_, blow)) => {
                signal(member, blow) + " at a step"
            }
            Self::Inside(_, Affliction::CancelOrder(_)) => "cancel a transaction".into(),
            Self::Inside(_, Affliction::CancelTriggers) => "cancel triggers".into(),
            Self::Inside(_, Affliction::Panic) => "panic in a handler".into(),
            Self::Inside(_, Affliction::ExhaustPool(_)) => "exhaust a pool".into(),
            Self::Crash(role, _) => format!("crash {}", role.name()),
            Self::FailOver(_) => "promote a standby".into(),
            Self::Link(_, _, LinkFault::Reset, _) => "link: reset".into(),
            Self::Link(_, _, LinkFault::BlackHole, _) => "link: black hole".into(),
            Self::Link(_, _, LinkFault::Delay(_), _) => "link: delay".into(),
            Self::Link(_, _, LinkFault::LoseReply(_), _) => "link: lost reply".into(),
            Self::Link(_, _, LinkFault::Late(_), _) => "link: late request".into(),
        }
    }
}

pub(super) struct Schedule {
    random: Xoshiro256PlusPlus,
    servers: Vec<(Role, Kind)>,
    broker: BrokerKind,
    database: DatabaseKind,
    bug: Option<Bug>,
    deck: Vec<Fault>,
    steps: Vec<Step>,
    clock: Duration,
}

impl Schedule {
    pub(super) fn of(campaign: &Campaign) -> Self {
        Self {
            random: Xoshiro256PlusPlus::seed_from_u64(campaign.seed),
            servers: layout(campaign.broker, campaign.database),
            broker: campaign.broker,
            database: campaign.database,
            bug: campaign.bug,
            deck: Vec::new(),
            steps: Vec::new(),
            clock: Duration::ZERO,
        }
    }

    /// The next fault, and how long after the start it is due.
    pub(super) fn deal(&mut self) -> (Duration, Fault) {
        let fault = loop {
            match self.deck.pop() {
                Some(fault) => break fault,
                None => self.deck = self.new_deck(),
            }
        };
        let due = self.clock + self.millis(GAP_MILLIS);
        let needs_room =
            self.bug.is_some() || matches!(fault, Fault::Crash(..) | Fault::FailOver(_));
        self.clock = if needs_room { due + OUTAGE_GAP } else { due };
        (due, fault)
    }

    fn new_deck(&mut self) -> Vec<Fault> {
        if let Some(bug) = self.bug {
            return vec![Fault::Inside(self.mortal(), bug.exposed_by())];
        }
        let mut deck = vec![
            Fault::Signal(self.mortal(), Blow::Kill),
            Fault::Signal(RECOVERER, Blow::Kill),
            Fault::Signal(self.random.random_range(0..MEMBERS), Blow::Freeze),
            Fault::Inside(self.worker(), Affliction::CancelTriggers),
            Fault::Inside(
                self.worker(),
                Affliction::ExhaustPool(self.millis(300..1500)),
            ),
        ];
        for blow in [
            Blow::Kill,
            Blow::Kill,
            Blow::Kill,
            Blow::Freeze,
            Blow::Freeze,
        ] {
            deck.push(Fault::Inside(
                self.mortal(),
                Affliction::AtStep(self.owner_step(), blow),
            ));
        }
        for blow in [Blow::Kill, Blow::Freeze] {
            let call = self.pick(&[Call::CommitByXid, Call::RollbackByXid]);
            let resource = if self.broker.has_branches() {
                BROKER
            } else {
                DATABASE
            };
            let step = Step::new(self.pick(&[Moment::Before, Moment::After]), call, resource);
            deck.push(Fault::Inside(
                RECOVERER,
                Affliction::AtStep(step.to_string(), blow),
            ));
        }
        for _ in 0..3 {
            deck.push(Fault::Inside(
                self.worker(),
                Affliction::CancelOrder(self.millis(0..8)),
            ));
        }
        deck.extend(
            [self.worker(), self.worker()].map(|worker| Fault::Inside(worker, Affliction::Panic)),
        );
        for (role, kind) in self.servers.clone() {
            deck.push(Fault::Crash(role, self.millis(0..500)));
            let requests = self.telling_requests(role, kind);
            let faults = [
                LinkFault::Reset,
                LinkFault::BlackHole,
                LinkFault::Delay(self.millis(5..80)),
                LinkFault::LoseReply(self.pick(&requests)),
                LinkFault::LoseReply(self.pick(&requests)),
                LinkFault::Late(self.pick(&requests)),
                LinkFault::Late(self.pick(&requests)),
            ];
            deck.extend(
                faults.map(|fault| Fault::Link(self.worker(), role, fault, self.millis(200..2200))),
            );
        }
        let with_standby = self
            .servers
            .iter()
            .filter(|(_, kind)| *kind == Kind::Postgres);
        let with_standby: Vec<_> = with_standby.map(|(role, _)| *role).collect();
        deck.push(Fault::FailOver(self.pick(&with_standby)));
        deck.shuffle(&mut self.random);
        deck
    }

    fn telling_requests(&self, role: Role, kind: Kind) -> Vec<&'static str> {
        match (role, self.database) {
            (Role::Log, DatabaseKind::Log) if !self.broker.has_branches() => {
                vec!["commit;begin", "commit;begin", ".claim(", ".renew("]
            }
            (Role::Log, _) if !self.broker.has_branches() => {
                let requests = ["record_commits(", ".claim(", ".renew("];
                [&requests, kind.telling_requests()].concat()
            }
            (Role::Log, DatabaseKind::Log) => vec!["record_commit(", "record_commit(", ".renew("],
            (Role::Log, DatabaseKind::Broker) => vec!["record_commit(", ".renew("],
            (Role::Log, _) => vec![
                "record_commits(",
                "record_commits(",
                "record_commit(",
                ".renew(",
            ],
            _ => kind.telling_requests().to_vec(),
        }
    }

    /// Goes through all of the steps that this pair takes before it repeats one.
    fn owner_step(&mut self) -> String {
        let on_database: &[_] = match self.database {
            DatabaseKind::Broker => &[],
            DatabaseKind::Log if !self.broker.has_branches() => {
                &[Call::End, Call::CommitOnePhase, Call::Rollback]
            }
            DatabaseKind::Log => &[Call::End, Call::CommitWithDecision, Call::Rollback],
            _ => &[Call::End, Call::Prepare, Call::Commit, Call::Rollback],
        };
        let on_broker = [
            Call::Prepare,
            Call::Commit,
            Call::CommitOnePhase,
            Call::Rollback,
        ];
        loop {
            if let Some(step) = self.steps.pop() {
                return step.to_string();
            }
            let calls = on_database.iter().map(|&call| (call, DATABASE));
            let on_broker = on_broker.iter().filter(|_| self.broker.has_branches());
            for (call, resource) in calls.chain(on_broker.map(|&call| (call, BROKER))) {
                self.steps.extend(
                    [Moment::Before, Moment::After].map(|moment| Step::new(moment, call, resource)),
                );
            }
            self.steps.shuffle(&mut self.random);
        }
    }

    fn worker(&mut self) -> usize {
        self.random.random_range(ELDER..RECOVERER)
    }

    fn mortal(&mut self) -> usize {
        self.random.random_range(ELDER + 1..RECOVERER)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.random_range(0..choices.len())]
    }

    fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random.random_range(range))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::Mode;
    use super::*;

    fn dealt(seed: u64, count: usize) -> Vec<(Duration, Fault)> {
        let mut schedule = Schedule::of(&Campaign {
            program: Default::default(),
            folder: Default::default(),
            keeps_evidence: false,
            broker: BrokerKind::Activemq,
            database: DatabaseKind::Mariadb,
            mode: Mode::Xa,
            bug: None,
            seed,
            duration: Duration::ZERO,
            messages: 0,
            faults: 0,
        });
        (0..count).map(|_| schedule.deal()).collect()
    }

    #[test]
    fn the_seed_alone_decides_the_schedule() {
        assert_eq!(dealt(7, 200), dealt(7, 200));
        assert_ne!(dealt(7, 200), dealt(8, 200));
    }

    #[test]
    fn the_first_deck_holds_every_kind_of_fault() {
        let names = |count| -> BTreeSet<_> {
            let faults = dealt(7, count).into_iter();
            faults
                .map(|(_, fault)| fault.name().replace("recoverer", "worker"))
                .collect()
        };
        assert_eq!(names(42), names(5000));
    }
}
