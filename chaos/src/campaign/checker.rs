//! Judges a run from the clients' history and the servers' data. It knows nothing of the protocol,
//! and takes no count from the product.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::hash::Hash;

use super::bank::{CREDITS, Transfer};
use super::history::{History, OrderHistory};
use super::observer::Holdings;

/// A way in which a guarantee was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Breach {
    /// An accepted message neither took effect nor is a dead letter.
    Lost,
    /// A message took effect more than once, counting a dead letter as an effect.
    Duplicated,
    /// Part of a transaction took effect without the rest.
    Torn,
    /// A balance is not what the transfers make it.
    WrongBalance,
    /// A message was received before the rows that it announces could be read.
    SeenEarly,
    /// A caller was told an outcome that the data contradicts.
    FalseOutcome,
    /// A branch is still prepared.
    LeftPrepared,
    /// A message is still in its queue.
    LeftWaiting,
    /// The log holds a commit row that should have gone.
    LeftInLog,
    /// The log reports a branch that was finished against its decision.
    Damaged,
    /// A process gave up or stalled, with no fault to explain it.
    Breakdown,
}

/// The checker's verdict.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Findings {
    /// Messages that were accepted, and so had to take effect once or be dead letters.
    pub messages: u64,
    /// Outcomes that callers were told, each compared with the data.
    pub outcomes: u64,
    /// Dead letters, by the type of their fault.
    pub dead_letters: BTreeMap<String, u64>,
    /// The sum of all balances and of the dead credits. Accounts start empty, so it must be 0.
    pub money: i64,
    /// The cases of each breach.
    pub breaches: BTreeMap<Breach, Vec<String>>,
}

impl Findings {
    /// How many cases there are of this breach.
    pub fn count(&self, breach: Breach) -> usize {
        self.breaches.get(&breach).map_or(0, Vec::len)
    }

    /// Whether waiting could still mend something.
    pub(super) fn is_unsettled(&self) -> bool {
        [Breach::Lost, Breach::LeftPrepared, Breach::LeftInLog]
            .iter()
            .any(|breach| self.count(*breach) > 0)
    }

    fn note(&mut self, breach: Breach, case: impl Display) {
        self.breaches
            .entry(breach)
            .or_default()
            .push(case.to_string());
    }
}

/// How often each thing is there. Reading a count takes it out, so that strays remain.
struct Copies<T>(HashMap<T, u32>);

impl<T: Hash + Eq> Copies<T> {
    fn of(things: impl IntoIterator<Item = T>) -> Self {
        let mut copies = HashMap::new();
        for thing in things {
            *copies.entry(thing).or_default() += 1;
        }
        Self(copies)
    }

    fn take(&mut self, thing: T) -> u32 {
        self.0.remove(&thing).unwrap_or_default()
    }
}

struct Checker {
    seed: u64,
    orders: Copies<i64>,
    debits: Copies<i64>,
    credits: Copies<i64>,
    dead: Copies<(&'static str, Option<i64>)>,
    /// What is left of each balance once the transfers are taken out.
    unexplained: HashMap<i64, i64>,
    findings: Findings,
}

/// What the servers hold of one transfer.
struct Trace {
    transfer: Transfer,
    debits: u32,
    credits: u32,
    /// For each of the publisher's messages.
    dead: Vec<u32>,
    dead_credits: u32,
}

pub(super) fn check(history: &History, holdings: &Holdings) -> Findings {
    let mut checker = Checker {
        seed: history.seed,
        orders: Copies::of(holdings.orders.iter().copied()),
        debits: Copies::of(holdings.debits.iter().copied()),
        credits: Copies::of(holdings.credits.iter().copied()),
        dead: Copies::of(
            holdings
                .dead
                .iter()
                .map(|letter| (letter.queue, letter.transfer)),
        ),
        unexplained: holdings.balances.clone(),
        findings: Findings {
            money: holdings.balances.values().sum(),
            ..Findings::default()
        },
    };
    for order in history.orders.values() {
        checker.order(order);
    }
    let mut findings = checker.finish();
    for letter in &holdings.dead {
        let fault = letter.fault.clone().unwrap_or_else(|| "none".into());
        *findings.dead_letters.entry(fault).or_default() += 1;
    }
    for id in &history.early {
        findings.note(
            Breach::SeenEarly,
            format_args!("the credit of transfer {id}"),
        );
    }
    for letter in &holdings.waiting {
        findings.note(Breach::LeftWaiting, format_args!("{letter:?}"));
    }
    for branch in &holdings.prepared {
        findings.note(Breach::LeftPrepared, branch);
    }
    for breakdown in &history.breakdowns {
        findings.note(Breach::Breakdown, breakdown);
    }
    for (breach, rows) in [
        (Breach::LeftInLog, holdings.log.others),
        (Breach::Damaged, holdings.log.heuristics),
    ] {
        if rows > 0 {
            findings.note(breach, format_args!("{rows} rows"));
        }
    }
    findings
}

impl Checker {
    fn order(&mut self, OrderHistory { order, claims, .. }: &OrderHistory) {
        let id = order.transfers.start;
        let traces: Vec<_> = order.transfers.clone().map(|id| self.trace(id)).collect();
        let rows = self.orders.take(id);
        let has_effect = rows > 0
            || traces.iter().any(|it| {
                it.debits + it.credits + it.dead_credits + it.dead.iter().sum::<u32>() > 0
            });
        for (voice, has_committed) in claims {
            self.findings.outcomes += 1;
            if *has_committed != has_effect {
                let outcome = if *has_committed {
                    "committed"
                } else {
                    "rolled back"
                };
                self.findings.note(
                    Breach::FalseOutcome,
                    format_args!("{voice:?} said that order {id} {outcome}"),
                );
            }
        }
        if has_effect && rows != u32::from(order.has_row) {
            self.findings
                .note(Breach::Torn, format_args!("order {id} has {rows} rows"));
        }
        if has_effect || claims.iter().any(|(_, has_committed)| *has_committed) {
            traces.into_iter().for_each(|trace| self.transfer(trace));
        }
    }

    fn trace(&mut self, id: i64) -> Trace {
        let transfer = Transfer::of(self.seed, id);
        Trace {
            transfer,
            debits: self.debits.take(id),
            credits: self.credits.take(id),
            dead: transfer
                .queues()
                .iter()
                .map(|queue| self.dead.take((queue, Some(id))))
                .collect(),
            dead_credits: self.dead.take((CREDITS, Some(id))),
        }
    }

    fn transfer(
        &mut self,
        Trace {
            transfer,
            debits,
            credits,
            dead,
            dead_credits,
        }: Trace,
    ) {
        let Transfer {
            id,
            payer,
            payee,
            amount,
            ..
        } = transfer;
        for (queue, dead) in transfer.queues().iter().zip(dead) {
            self.message(queue, id, debits, dead);
        }
        if debits > 0 {
            self.message(CREDITS, id, credits, dead_credits);
            *self.unexplained.entry(payer).or_default() += amount;
        }
        if credits > 0 {
            *self.unexplained.entry(payee).or_default() -= amount;
        }
        self.findings.money += i64::from(dead_credits) * amount;
        if debits == 0 && credits + dead_credits > 0 {
            self.findings.note(
                Breach::Torn,
                format_args!("transfer {id} has a credit and no debit"),
            );
        }
        if debits > 0 && transfer.is_poison() {
            self.findings.note(
                Breach::Torn,
                format_args!("transfer {id} failed, and has a debit"),
            );
        }
    }

    fn message(&mut self, queue: &str, id: i64, effects: u32, dead: u32) {
        self.findings.messages += 1;
        let breach = match effects + dead {
            0 => Breach::Lost,
            1 => return,
            _ => Breach::Duplicated,
        };
        self.findings.note(
            breach,
            format_args!("transfer {id} in {queue}: {effects} effects, {dead} dead letters"),
        );
    }

    fn finish(mut self) -> Findings {
        let strays =
            self.orders.0.len() + self.debits.0.len() + self.credits.0.len() + self.dead.0.len();
        if strays > 0 {
            self.findings.note(
                Breach::Torn,
                format_args!("{strays} rows or dead letters belong to no order"),
            );
        }
        for (account, excess) in self
            .unexplained
            .into_iter()
            .filter(|(_, excess)| *excess != 0)
        {
            self.findings.note(
                Breach::WrongBalance,
                format_args!("account {account} is off by {excess}"),
            );
        }
        if self.findings.money != 0 {
            let money = self.findings.money;
            self.findings.note(
                Breach::WrongBalance,
                format_args!("all the money adds up to {money}"),
            );
        }
        self.findings
    }
}

#[cfg(test)]
mod tests {
    use super::super::bank::{Order, Sort, TRANSFERS};
    use super::super::observer::Letter;
    use super::super::wire::Voice;
    use super::Breach::*;
    use super::*;

    fn letter(queue: &'static str, id: i64) -> Letter {
        Letter {
            queue,
            transfer: Some(id),
            fault: None,
        }
    }

    /// One committed order with one plain transfer, changed by `spoil`.
    fn breaches(spoil: impl FnOnce(&mut History, &mut Holdings)) -> Vec<Breach> {
        let transfer = Transfer::of(0, 1);
        assert_eq!(transfer.sort, Sort::Plain);
        let order = Order {
            transfers: 1..2,
            has_row: true,
        };
        let order = OrderHistory {
            order,
            id: None,
            claims: vec![(Voice::Commit, true)],
        };
        let mut history = History {
            orders: [(1, order)].into(),
            ..History::default()
        };
        let mut holdings = Holdings {
            orders: vec![1],
            debits: vec![1],
            credits: vec![1],
            balances: [
                (transfer.payer, -transfer.amount),
                (transfer.payee, transfer.amount),
            ]
            .into(),
            ..Holdings::default()
        };
        spoil(&mut history, &mut holdings);
        check(&history, &holdings).breaches.into_keys().collect()
    }

    #[test]
    fn a_message_may_take_effect_or_be_a_dead_letter() {
        assert_eq!(breaches(|_, _| {}), []);
        let dead_credit = breaches(|_, it| {
            it.credits.clear();
            it.balances.retain(|_, balance| *balance < 0);
            it.dead.push(letter(CREDITS, 1));
        });
        assert_eq!(dead_credit, []);
    }

    #[test]
    fn each_breach_is_found() {
        assert_eq!(breaches(|_, it| it.credits.clear()), [Lost, WrongBalance]);
        assert_eq!(breaches(|_, it| it.debits.push(1)), [Duplicated]);
        assert_eq!(
            breaches(|_, it| it.dead.push(letter(TRANSFERS, 1))),
            [Duplicated]
        );
        assert_eq!(breaches(|_, it| it.orders.clear()), [Torn]);
        assert_eq!(breaches(|_, it| it.credits.push(2)), [Torn]);
        assert_eq!(
            breaches(|_, it| it.debits.clear()),
            [Lost, Torn, WrongBalance]
        );
        assert_eq!(
            breaches(|_, it| it.balances.extend([(-1, 5), (-2, -5)])),
            [WrongBalance]
        );
        assert_eq!(
            breaches(|_, it| *it = Holdings::default()),
            [Lost, FalseOutcome]
        );
        assert_eq!(breaches(|it, _| it.early.extend([1])), [SeenEarly]);
        let denied = |it: &mut History| {
            it.orders
                .values_mut()
                .for_each(|order| order.claims.push((Voice::LookUp, false)))
        };
        assert_eq!(breaches(|it, _| denied(it)), [FalseOutcome]);
        assert_eq!(
            breaches(|_, it| it.prepared.push("xid".into())),
            [LeftPrepared]
        );
        assert_eq!(
            breaches(|_, it| it.waiting.push(letter(CREDITS, 1))),
            [LeftWaiting]
        );
        assert_eq!(breaches(|_, it| it.log.others = 1), [LeftInLog]);
        assert_eq!(breaches(|_, it| it.log.heuristics = 1), [Damaged]);
        assert_eq!(
            breaches(|it, _| it.breakdowns.push("exited".into())),
            [Breakdown]
        );
    }
}
