//! What an operator does with dead letters.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use handfast_coordinator::{Coordinator, Error};
use handfast_participants::{
    Broker, Consumer, ConsumerOptions, Delivery, Destination, MAX_BATCH, Source,
};

use crate::DeadLetter;
use crate::dead_letter::SUFFIX;

const BATCH: usize = 100;
const POLL: Duration = Duration::from_millis(200);
/// How long to wait for letters that another consumer holds, or that a dead one did.
const PATIENCE: Duration = Duration::from_secs(5);

/// The dead letters of one queue or subscription.
#[derive(Clone, Debug)]
pub struct DeadQueue {
    broker: Broker,
    name: String,
}

/// Which letters to [dispose](DeadQueue::dispose) of.
#[derive(Clone, Debug)]
pub enum Selection {
    /// Every one. A letter that fails again meanwhile is not taken twice.
    All,
    /// Those with these message ids.
    Ids(BTreeSet<String>),
}

/// What becomes of a dead letter.
#[derive(Clone, Debug)]
pub enum Disposal {
    /// It is sent again without its fault: to this destination, or else to the queue that it came
    /// from. A subscription's letter needs a destination, since its topic has other subscribers.
    Replay(Option<Destination>),
    /// It is deleted.
    Discard,
}

impl DeadQueue {
    /// The dead letters of `source`, which may also be the dead-letter queue itself.
    pub fn of(broker: &Broker, source: &Source) -> Self {
        let name = match source {
            Source::Queue(name) if name.ends_with(SUFFIX) => name.clone(),
            source => DeadLetter::queue_for(source),
        };
        let broker = broker.clone();
        Self { broker, name }
    }

    /// The dead-letter queue's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Reads the oldest letters, and takes none.
    pub async fn list(&self, limit: usize) -> Result<Vec<DeadLetter>, Error> {
        let messages = self.broker.browse(&self.name, limit).await?;
        Ok(messages.into_iter().map(DeadLetter::read).collect())
    }

    /// For each text, the letter with that message id or unambiguous prefix of one, among the
    /// oldest [`MAX_BATCH`].
    pub async fn find(&self, texts: &[String]) -> Result<Vec<DeadLetter>, Error> {
        let mut letters = self.list(MAX_BATCH).await?;
        letters.sort_by(|a, b| a.message.id.cmp(&b.message.id));
        letters.dedup_by(|a, b| a.message.id == b.message.id);
        let found = texts.iter().map(|text| {
            let from = letters.partition_point(|letter| id_of(letter) < text.as_str());
            let mut matches = (letters[from..].iter())
                .take_while(|letter| !text.is_empty() && id_of(letter).starts_with(text));
            let problem = match (matches.next(), matches.next()) {
                (Some(letter), next) if next.is_none() || id_of(letter) == text => {
                    return Ok(letter.clone());
                }
                (Some(_), _) => "several letters",
                (None, _) => "no letter",
            };
            let name = &self.name;
            Err(Error::Invalid(format!(
                "{text:?} matches {problem} in {name}"
            )))
        });
        found.collect()
    }

    /// Takes letters out, up to a hundred in each transaction, and tells `progress` how many after
    /// each commit. Whatever happens, a replayed letter is in exactly one of the two queues.
    ///
    /// The broker must be registered with the coordinator.
    pub async fn dispose(
        &self,
        coordinator: &Coordinator,
        selection: &Selection,
        disposal: &Disposal,
        progress: impl FnMut(usize),
    ) -> Result<(), Error> {
        // A refusal after the letters are taken would count as a delivery of each.
        if let Disposal::Replay(to @ None) = disposal {
            for letter in self.list(MAX_BATCH).await? {
                if selection.has(id_of(&letter)) {
                    destination(&letter, to)?;
                }
            }
        }
        let mut options = ConsumerOptions::default().with_prefetch(MAX_BATCH);
        // Such a broker would drop the letters that had been passed over too often.
        if let (Selection::Ids(ids), Some(_)) = (selection, self.broker.delivery_limit()) {
            options = options.with_selector(selector(ids));
        }
        let consumer = self.broker.consume_with(self.name.as_str(), &options);
        let mut sifter = Sifter {
            consumer: consumer.await?,
            selection,
            taken: HashSet::new(),
            passed: Vec::new(),
        };
        let result = self.dispose_of(coordinator, &mut sifter, disposal, progress);
        let result = result.await;
        sifter.passed.into_iter().for_each(Delivery::put_back);
        result
    }

    async fn dispose_of(
        &self,
        coordinator: &Coordinator,
        sifter: &mut Sifter<'_>,
        disposal: &Disposal,
        mut progress: impl FnMut(usize),
    ) -> Result<(), Error> {
        while let Some(batch) = sifter.next().await? {
            let transaction = coordinator.begin()?;
            let session = transaction.enlist(&self.broker).await?;
            for delivery in &batch {
                if let Disposal::Replay(to) = disposal {
                    let letter = DeadLetter::read(delivery.message().clone());
                    session
                        .send(destination(&letter, to)?, letter.message)
                        .await?;
                }
                session.acknowledge(delivery).await?;
            }
            drop(session);
            transaction.commit().await?;
            progress(batch.len());
        }
        Ok(())
    }
}

/// Holds the letters that are not wanted, to get at those behind them.
struct Sifter<'a> {
    consumer: Consumer,
    selection: &'a Selection,
    taken: HashSet<String>,
    passed: Vec<Delivery>,
}

impl Sifter<'_> {
    async fn next(&mut self) -> Result<Option<Vec<Delivery>>, Error> {
        let mut idle_since = Instant::now();
        while idle_since.elapsed() < PATIENCE {
            if matches!(self.selection, Selection::Ids(ids) if ids.len() == self.taken.len()) {
                return Ok(None);
            }
            let batch = self.consumer.receive_batch(BATCH, POLL).await?;
            if !batch.is_empty() {
                idle_since = Instant::now();
            } else if self.passed.is_empty() && self.consumer.is_drained().await? {
                break;
            }
            let (wanted, passed): (Vec<_>, Vec<_>) =
                batch.into_iter().partition(|delivery| self.wants(delivery));
            self.passed.extend(passed);
            if !wanted.is_empty() {
                let ids = wanted
                    .iter()
                    .filter_map(|letter| letter.message().id.clone());
                self.taken.extend(ids);
                return Ok(Some(wanted));
            }
        }
        let Selection::Ids(ids) = self.selection else {
            return Ok(None);
        };
        match ids.iter().find(|id| !self.taken.contains(*id)) {
            None => Ok(None),
            Some(id) => Err(Error::Invalid(format!(
                "cannot take the letter {id}: it is gone, another consumer holds it, or an \
                 earlier letter of its group must go first"
            ))),
        }
    }

    fn wants(&self, delivery: &Delivery) -> bool {
        let id = delivery.message().id.as_deref().unwrap_or_default();
        !self.taken.contains(id) && self.selection.has(id)
    }
}

impl Selection {
    fn has(&self, id: &str) -> bool {
        match self {
            Self::All => true,
            Self::Ids(ids) => ids.contains(id),
        }
    }
}

fn selector(ids: &BTreeSet<String>) -> String {
    let quoted = ids.iter().map(|id| format!("'{}'", id.replace('\'', "''")));
    let ids = quoted.collect::<Vec<_>>().join(", ");
    format!("uuid IN ({ids}) OR JMSMessageID IN ({ids})")
}

fn id_of(letter: &DeadLetter) -> &str {
    letter.message.id.as_deref().unwrap_or_default()
}

fn destination(letter: &DeadLetter, to: &Option<Destination>) -> Result<Destination, Error> {
    let problem = match (to, &letter.source) {
        (Some(to), _) => return Ok(to.clone()),
        (None, Some(source @ Source::Queue(_))) => return Ok(source.destination()),
        (None, Some(_)) => {
            "came from a subscription, and its topic's other subscribers have had it"
        }
        (None, None) => "does not say where it came from",
    };
    Err(Error::Invalid(format!(
        "the letter {} {problem}; name a destination",
        id_of(letter)
    )))
}
