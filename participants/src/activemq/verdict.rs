//! Telling the broker to commit or roll back, and making sure that it has.

use std::pin::pin;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::connection::{Answer, Connection, Wire};
use super::failure::Failure;
use super::openwire::{CodecError, Reply, TxId, Verb};
use super::recovery::list;
use super::settings::Kind;

/// How long a commit counts on the next branch's write before it makes one of its own.
const FOLLOWER_WAIT: Duration = Duration::from_millis(25);

/// The least time in which the broker has answered a branch's work on one connection.
#[derive(Default)]
pub(super) struct Pace(Mutex<Option<Duration>>);

impl Pace {
    /// Notes how long an answer took, and says whether most of that was spent in a queue.
    pub fn shows_queueing(&self, taken: Duration) -> bool {
        let mut fastest = self.0.lock();
        let least = fastest.unwrap_or(taken).min(taken);
        *fastest = Some(least);
        taken > 2 * least
    }
}

fn ask(wire: &mut Wire, kind: Kind, verb: Verb, tx: &TxId) -> Result<Vec<Answer>, CodecError> {
    let verdict = wire.verb(verb, tx)?;
    Ok(match kind {
        Kind::Classic => vec![verdict],
        // When it hangs up, Artemis reports success for whatever is running. An answer to one
        // more command shows that this was not that.
        Kind::Artemis => vec![verdict, wire.ping()?],
    })
}

/// Commits or rolls back a transaction.
pub(super) async fn finish(
    connection: &Connection,
    kind: Kind,
    verb: Verb,
    tx: &TxId,
) -> Result<(), Failure> {
    let answers = connection.write_now(|wire| ask(wire, kind, verb, tx))?;
    connection.check(answers).await
}

/// Commits a branch that another will follow on its connection, in the same write as that one.
/// Artemis reads on while it waits for its disk, so the two can share a flush. Classic would make
/// the follower wait. It pays only on a busy broker: an idle one is better left to commit while the
/// follower's handler runs.
pub(super) async fn commit_with_follower(
    connection: &Connection,
    tx: &TxId,
) -> Result<(), Failure> {
    let answers = connection.write_later(|wire| ask(wire, Kind::Artemis, Verb::Commit, tx))?;
    let mut checking = pin!(connection.check(answers));
    if let Ok(checked) = timeout(FOLLOWER_WAIT, &mut checking).await {
        return checked;
    }
    connection.shared.send_without_waiting();
    checking.await
}

/// Commits a branch that another will follow on its connection. Classic is not asked to answer,
/// since that branch's fence tells as much, and each answer wakes this process.
pub(super) async fn commit_quietly(connection: &Connection, tx: &TxId) -> Result<(), Failure> {
    let mut answer = connection.write_now(|wire| match &mut wire.fence {
        Some(fence) => {
            wire.out.transaction(None, Verb::Commit, Some(tx))?;
            Ok(fence.next_pull())
        }
        None => wire.verb(Verb::Commit, tx),
    })?;
    let heard = match timeout(FOLLOWER_WAIT, &mut answer).await {
        Ok(Ok(Reply::Done)) => return Ok(()),
        Ok(Ok(Reply::Failed(exception))) => Err(Failure::Refused(exception)),
        Ok(_) => Err(connection
            .abort("the broker did not answer a commit")
            .into()),
        Err(_) => {
            connection.write_now(|wire| wire.fence(&mut Vec::new()))?;
            connection.wait(answer).await.map(drop)
        }
    };
    match (&heard, tx) {
        // The complaint may be of the next branch's work.
        (Err(failure @ Failure::Refused(_)), TxId::Xa(xid))
            if !failure.mentions(&["XAException"]) && !list(connection).await?.contains(xid) =>
        {
            Ok(())
        }
        _ => heard,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_distant_broker_is_not_taken_for_a_busy_one() {
        let pace = Pace::default();
        let shown = [30, 35, 28, 57, 30].map(|ms| pace.shows_queueing(Duration::from_millis(ms)));
        assert_eq!(shown, [false, false, false, true, false]);
    }
}
