//! The triggers that move the money.

use std::collections::{BTreeMap, HashSet};

use handfast_coordinator::{Error, Transaction};
use handfast_triggers::{
    Acknowledge, Condition, ErrorDocuments, Fault, Joined, Received, RunningTrigger, Trigger,
};

use super::super::Mode;
use super::super::bank::{APPROVALS, CREDITS, REQUESTS, Sort, TRANSFERS, Transfer};
use super::super::wire::{Affliction, Event};
use super::{Member, despite_outages, tell};

impl Member {
    pub(super) async fn start_triggers(&self) -> Result<[RunningTrigger; 3], Error> {
        let (broker, coordinator) = (&self.bank.broker, &self.coordinator);
        let acknowledge = match self.mode {
            Mode::Xa => Acknowledge::Xa,
            Mode::AutoAck => Acknowledge::Auto,
        };
        let trigger = |name, queue| {
            let trigger = Trigger::new(name).state(self.clone()).from(broker, queue);
            let trigger = trigger
                .acknowledge(acknowledge)
                .error_documents(ErrorDocuments::Off);
            trigger.concurrency(1).batch(self.mode.batch())
        };
        // After a few kills most messages would be suspects, and run one at a time. Joins still do.
        let in_bulk = |name, queue| trigger(name, queue).max_crashes(None);
        let approved = || Condition::all("approved", [REQUESTS, APPROVALS]);
        let triggers = tokio::try_join!(
            despite_outages(|| in_bulk("debit", TRANSFERS).start(coordinator, debit_plain)),
            despite_outages(|| in_bulk("credit", CREDITS).start(coordinator, credit)),
            despite_outages(|| {
                let both = trigger("join", REQUESTS).from(broker, APPROVALS);
                both.when(approved(), debit_joined)
                    .start_conditions(coordinator)
            }),
        )?;
        Ok(triggers.into())
    }

    async fn debit(&self, tx: &Transaction, transfers: &[Transfer]) -> Result<(), Fault> {
        self.book(tx, "debits", transfers, |transfer| {
            (transfer.payer, -transfer.amount)
        })
        .await?;
        let broker = tx.enlist(&self.bank.broker).await?;
        for transfer in transfers {
            broker.send(CREDITS, transfer.message()?).await?;
            match transfer.sort {
                Sort::Refused => return Err(Fault::new("Refused", "the transfer is poison")),
                Sort::Panicking => panic_with("the transfer is poison"),
                _ => {}
            }
        }
        let messages = transfers
            .iter()
            .map(|transfer| transfer.queues().len() as u64)
            .sum();
        tx.after_commit(async move {
            tell(Event::Handled {
                messages,
                reached: [0; 2],
            })
        });
        Ok(())
    }

    async fn book(
        &self,
        tx: &Transaction,
        table: &str,
        transfers: &[Transfer],
        change: fn(&Transfer) -> (i64, i64),
    ) -> Result<(), Fault> {
        let mut changes = BTreeMap::new();
        for (account, amount) in transfers.iter().map(change) {
            *changes.entry(account).or_default() += amount;
        }
        let entries = format!("insert into {table} values ({})", ids(transfers, "), ("));
        self.query(tx, entries).await?;
        if let Some(affliction) = self.afflictions.take(|armed| *armed == Affliction::Panic) {
            tell(Event::Suffered(affliction));
            panic_with("the schedule said so");
        }
        self.query(tx, self.bank.adjustment(changes))
            .await
            .map(drop)
    }

    async fn query(&self, tx: &Transaction, sql: String) -> Result<Vec<Vec<i64>>, Fault> {
        Ok(self.bank.inside(tx, sql).await?)
    }
}

#[expect(clippy::panic, reason = "a handler's panic is one of the faults")]
fn panic_with(reason: &str) {
    panic!("{reason}");
}

fn ids(transfers: &[Transfer], separator: &str) -> String {
    let ids: Vec<_> = transfers
        .iter()
        .map(|transfer| transfer.id.to_string())
        .collect();
    ids.join(separator)
}

fn bodies(batch: Vec<Received<Transfer>>) -> Vec<Transfer> {
    batch.into_iter().map(Received::into_body).collect()
}

async fn debit_plain(
    tx: &Transaction,
    member: Member,
    batch: Vec<Received<Transfer>>,
) -> Result<(), Fault> {
    member.debit(tx, &bodies(batch)).await
}

async fn debit_joined(tx: &Transaction, member: Member, joined: Joined) -> Result<(), Fault> {
    member.debit(tx, &[joined.get(REQUESTS)?]).await
}

async fn credit(
    tx: &Transaction,
    member: Member,
    batch: Vec<Received<Transfer>>,
) -> Result<(), Fault> {
    let transfers = bodies(batch);
    let debits = format!(
        "select id from debits where id in ({})",
        ids(&transfers, ", ")
    );
    let debited: HashSet<_> = member
        .query(tx, debits)
        .await?
        .into_iter()
        .flatten()
        .collect();
    let early = transfers
        .iter()
        .map(|transfer| transfer.id)
        .filter(|id| !debited.contains(id));
    let early: Vec<_> = early.collect();
    if !early.is_empty() {
        tell(Event::Early(early));
    }
    member
        .book(tx, "credits", &transfers, |transfer| {
            (transfer.payee, transfer.amount)
        })
        .await?;
    let reached = [Sort::Plain, Sort::Joined].map(|sort| {
        let of_sort = transfers.iter().filter(|transfer| transfer.sort == sort);
        of_sort
            .map(|transfer| transfer.id)
            .max()
            .unwrap_or_default()
    });
    let messages = transfers.len() as u64;
    tx.after_commit(async move { tell(Event::Handled { messages, reached }) });
    Ok(())
}
