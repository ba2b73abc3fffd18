//! What happens inside a trigger's transaction: the history, the joins, and then user code.

use handfast_coordinator::{Error, Transaction};

use super::item::{Item, Job};
use crate::burial::{Burial, Detail};
use crate::condition::Join;
use crate::received::sealed::Blamed;
use crate::runtime::Runtime;
use crate::state::{Arrival, Keys};
use crate::{Acknowledge, Counts, Failure, Fault, Joined, Resolution, plain};

pub(super) enum Outcome {
    /// The transaction should commit, and then this has been done.
    Done(Counts),
    /// A catch handler wants the handler to run again.
    Retry(Fault),
}

/// What the history and the joins make of a message.
enum Admission {
    Run(Joined),
    Stored,
    Duplicate,
    Discarded,
    Refused(Fault),
}

pub(super) struct Work<'a> {
    pub(super) runtime: &'a Runtime,
    pub(super) tx: &'a Transaction,
    /// Several only if the job of each is [`Job::Handle`].
    pub(super) items: &'a [Item],
}

impl Work<'_> {
    pub(super) async fn perform(&self) -> Result<Outcome, Blamed> {
        let repeats = self.find_repeats().await?;
        match self.items {
            [_] if repeats[0] => Ok(Outcome::Done(Admission::Duplicate.counts())),
            [item] => match &item.job {
                Job::Handle => self.handle(&repeats).await,
                Job::Catch(fault) | Job::Bury(fault) => {
                    crate::telemetry::traced(
                        self.tx,
                        Some(&item.received),
                        self.dispose(item, fault),
                    )
                    .await
                }
            },
            _ => self.handle(&repeats).await,
        }
    }

    /// For each item, whether a broker that cannot prepare has delivered it after it took effect.
    async fn find_repeats(&self) -> Result<Vec<bool>, Error> {
        let is_auto = self.runtime.settings.acknowledge == Acknowledge::Auto;
        if is_auto && matches!(self.items[0].job, Job::Handle) {
            return Ok(vec![false; self.items.len()]);
        }
        let deliveries: Vec<_> = self.items.iter().map(|item| &item.delivery).collect();
        plain::enter(self.tx, &deliveries).await
    }

    async fn handle(&self, repeats: &[bool]) -> Result<Outcome, Blamed> {
        let (mut counts, mut due) = (Counts::default(), Vec::new());
        for (at, admission) in self.admit(repeats).await?.into_iter().enumerate() {
            counts += admission.counts();
            match admission {
                Admission::Run(joined) => due.push((at, joined)),
                Admission::Refused(fault) => return Err(Blamed::on(at, fault)),
                Admission::Stored | Admission::Duplicate | Admission::Discarded => {}
            }
        }
        let routes = &self.runtime.settings.routes;
        for run in
            due.chunk_by(|(one, _), (next, _)| self.items[*one].route == self.items[*next].route)
        {
            let route = self.items[run[0].0].route;
            if let Some((_, handler)) = route.map(|route| &routes[route]) {
                handler.handle(self.tx, run.to_vec()).await?;
            }
        }
        Ok(Outcome::Done(counts))
    }

    /// The handler's transaction rolled back, and its history and join rows with it. So the
    /// message is admitted again, which also collects the other messages of its join.
    async fn dispose(&self, item: &Item, fault: &Fault) -> Result<Outcome, Blamed> {
        let (settings, state) = (&self.runtime.settings, &self.runtime.state);
        let is_admitted = item.route.is_some() && item.detail != Detail::MessageOnly;
        let admission = if is_admitted {
            self.admit(&[false]).await?.pop()
        } else {
            None
        };
        let joined = match admission {
            Some(Admission::Run(joined)) => joined,
            None | Some(Admission::Refused(_)) => joined(item, Vec::new()),
            Some(overtaken) => return Ok(Outcome::Done(overtaken.counts())),
        };
        let mut parts = joined.earlier.clone();
        parts.push(item.part.clone());
        let (attempts, mut counts) = (item.received.attempt, Counts::default());

        if let (Job::Catch(_), Some(catch)) = (&item.job, settings.catch_for(fault)) {
            let failure = Failure {
                fault: fault.clone(),
                joined,
                attempts_left: settings.max_attempts.saturating_sub(attempts),
            };
            let resolution = catch.catch(self.tx, failure).await;
            match resolution.map_err(|fault| Blamed::on(0, fault))? {
                Resolution::Retry => return Ok(Outcome::Retry(fault.clone())),
                Resolution::Discard => {
                    counts.discarded = 1;
                    return Ok(Outcome::Done(counts));
                }
                Resolution::DeadLetter => {}
            }
        }

        if !is_admitted && let Some(own) = parts.last_mut() {
            own.history_key = None;
        }
        let join = item.route.map(|route| &settings.routes[route].0.join);
        if is_admitted && let Some(Join::OnlyOne(name)) = join {
            // A message that failed does not count as the one.
            state
                .forget(self.tx, Some(name), &Keys::from_iter([item.activation()]))
                .await?;
        }
        let burial = Burial {
            parts: &parts,
            fault,
            attempts,
            detail: item.detail,
        };
        burial.perform(self.runtime, self.tx).await?;
        counts.dead_lettered = parts.len() as u64;
        Ok(Outcome::Done(counts))
    }

    /// Answers for each item in turn.
    async fn admit(&self, repeats: &[bool]) -> Result<Vec<Admission>, Blamed> {
        let settings = &self.runtime.settings;
        let needs_no_state = |item: &Item| {
            item.part.history_key.is_none()
                && (item.route)
                    .is_some_and(|route| matches!(settings.routes[route].0.join, Join::Any))
        };
        if !self.items.iter().all(needs_no_state) {
            return Box::pin(self.admit_by_state(repeats)).await;
        }
        let admit = |(item, &is_repeat)| match is_repeat {
            true => Admission::Duplicate,
            false => Admission::Run(joined(item, Vec::new())),
        };
        Ok(self.items.iter().zip(repeats).map(admit).collect())
    }

    async fn admit_by_state(&self, repeats: &[bool]) -> Result<Vec<Admission>, Blamed> {
        let mut new_keys = Default::default();
        if let Some(history) = &self.runtime.settings.history {
            let fresh = self
                .items
                .iter()
                .zip(repeats)
                .filter(|(_, is_repeat)| !**is_repeat);
            let keys: Keys = fresh
                .flat_map(|(item, _)| item.part.history_key.as_deref())
                .collect();
            let remembered = (self.runtime.state).remember(self.tx, None, &keys, history.window);
            new_keys = remembered.await?;
        }
        let (mut admissions, mut joining) = (Vec::new(), Vec::new());
        for (at, item) in self.items.iter().enumerate() {
            let key = item.part.history_key.as_deref();
            admissions.push(Admission::Duplicate);
            if !repeats[at] && key.is_none_or(|key| new_keys.remove(key)) {
                joining.push((at, item));
            }
        }
        // Rows are locked in one order, so that batches which share joins do not deadlock.
        joining.sort_by_key(|&(_, item)| (item.route, item.activation()));
        for run in joining.chunk_by(|(_, one), (_, next)| one.route == next.route) {
            let (places, items): (Vec<_>, Vec<_>) = run.iter().copied().unzip();
            let answers = self.join(&items).await.map_err(|error| match places[..] {
                [culprit] => Blamed::on(culprit, error.into()),
                _ => error.into(),
            })?;
            for (at, admission) in places.into_iter().zip(answers) {
                admissions[at] = admission;
            }
        }
        Ok(admissions)
    }

    /// Answers for each of some items that meet the same condition, in one round trip.
    async fn join(&self, items: &[&Item]) -> Result<Vec<Admission>, Error> {
        let Some(route) = items[0].route else {
            return Ok(items.iter().map(|_| Admission::Discarded).collect());
        };
        let (state, (condition, _)) = (&self.runtime.state, &self.runtime.settings.routes[route]);
        let run = |item| Admission::Run(joined(item, Vec::new()));
        Ok(match &condition.join {
            Join::Any => items.iter().copied().map(run).collect(),
            Join::OnlyOne(name) => {
                let keys: Keys = items.iter().map(|item| item.activation()).collect();
                let mut new =
                    (state.remember(self.tx, Some(name), &keys, condition.timeout)).await?;
                let admit = |item| match new.remove(Item::activation(item)) {
                    true => run(item),
                    false => Admission::Discarded,
                };
                items.iter().copied().map(admit).collect()
            }
            Join::All(name) => {
                let types = condition.types.as_deref().unwrap_or_default();
                let parts: Vec<_> = items.iter().map(|item| &item.part).collect();
                let arrivals = state.arrive(self.tx, name, types, condition.timeout, &parts);
                let admit = |(item, arrival): (&&Item, _)| match arrival {
                    Arrival::Waiting => Admission::Stored,
                    Arrival::Complete(earlier) => Admission::Run(joined(item, earlier)),
                    Arrival::Repeated => Admission::Refused(Fault::of_runtime(
                        Fault::JOIN_REPEATED,
                        format!(
                            "another {} with this activation id is waiting in the join {name}",
                            item.part.document_type
                        ),
                    )),
                };
                items.iter().zip(arrivals.await?).map(admit).collect()
            }
        })
    }
}

impl Admission {
    fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        match self {
            Self::Run(_) | Self::Stored => counts.handled = 1,
            Self::Duplicate => counts.duplicates = 1,
            Self::Discarded => counts.discarded = 1,
            Self::Refused(_) => {}
        }
        counts
    }
}

fn joined(item: &Item, earlier: Vec<crate::received::Part>) -> Joined {
    Joined {
        last: item.received.clone(),
        last_type: item.part.document_type.clone(),
        earlier,
    }
}
