//! One consumer of a queue or a subscription.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::within;
use handfast_coordinator::postgres::{READ_COMMITTED, literal};
use sqlx::Row;
use sqlx::postgres::PgRow;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::DropGuard;
use tokio_util::task::AbortOnDropHandle;

use super::claims::Claim;
use super::{Mail, Queues, stored};
use crate::postgres::script::Script;
use crate::transport::Receiver;
use crate::{Delivery, Source};

/// A batch ends with the message that takes it past this size.
const BATCH_BYTES: usize = 16 << 20;
/// Long enough to read the largest message over a slow link.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct PgReceiver {
    subscription: Arc<Subscription>,
    /// A claim whose caller went away. It is picked up by the next call, so that its messages
    /// are not counted as delivered for nothing.
    claiming: Option<AbortOnDropHandle<Result<Claimed, ResourceError>>>,
    /// What such a claim took beyond the next caller's batch.
    surplus: Vec<Delivery>,
}

struct Subscription {
    queues: Arc<Queues>,
    source: Arc<Source>,
    /// The source, as a SQL literal.
    queue: String,
    is_exclusive: bool,
    signal: Arc<Notify>,
    consuming: Arc<DropGuard>,
}

struct Claimed {
    deliveries: Vec<Delivery>,
    /// When another claim could find more without any message being sent.
    retry_after: Option<Duration>,
}

impl PgReceiver {
    pub(super) fn new(queues: &Arc<Queues>, source: &Source, is_exclusive: bool) -> Self {
        let subscription = Arc::new(Subscription {
            queues: queues.clone(),
            source: source.clone().into(),
            queue: literal(&source.to_string()),
            is_exclusive,
            signal: queues.wakeups.signal(source),
            consuming: queues.keep_consuming(),
        });
        Self {
            subscription,
            claiming: None,
            surplus: Vec::new(),
        }
    }

    async fn claim(&mut self, max: usize) -> Result<Claimed, ResourceError> {
        let start = || {
            AbortOnDropHandle::new(tokio::spawn(within(
                CALL_TIMEOUT,
                self.subscription.clone().claim(max),
            )))
        };
        let answer = self.claiming.get_or_insert_with(start).await;
        self.claiming = None;
        answer.map_err(ResourceError::unavailable)?
    }
}

impl Drop for PgReceiver {
    fn drop(&mut self) {
        self.surplus.drain(..).for_each(Delivery::put_back);
        if let (Some(claiming), Ok(runtime)) =
            (self.claiming.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async {
                if let Ok(Ok(claimed)) = claiming.await {
                    claimed.deliveries.into_iter().for_each(Delivery::put_back);
                }
            });
        }
    }
}

impl Subscription {
    async fn claim(self: Arc<Self>, max: usize) -> Result<Claimed, ResourceError> {
        let Queues {
            schema,
            claims,
            connections,
            ..
        } = &*self.queues;
        let mut token = claims.issue_token();
        let (queue, claimant, value, is_exclusive) =
            (&self.queue, claims.claimant, token.value, self.is_exclusive);
        let mut connection = connections.acquire().await?;
        let rows = connection
            .query(format!(
                "begin isolation level read committed, read write;
                 select {schema}.claim({queue}, {claimant}, {value}, {max}, {BATCH_BYTES}, {is_exclusive});
                 commit; select * from {schema}.claimed({queue}, {value})"
            ))
            .await?;
        connection.release();
        let (first, messages) = rows.split_first().ok_or(sqlx::Error::RowNotFound)?;
        let seconds: Option<f64> = first.try_get(0)?;
        let deliveries = messages
            .iter()
            .map(|row| self.deliver(row, value))
            .collect::<Result<_, _>>()?;
        token.is_answered = true;
        self.queues.note_claimed(messages.len());
        let retry_after =
            seconds.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default());
        Ok(Claimed {
            deliveries,
            retry_after,
        })
    }

    fn deliver(&self, row: &PgRow, token: i64) -> Result<Delivery, ResourceError> {
        let message = stored::read(row)?;
        let position = parse_position(row.try_get("position")?);
        let claim = Claim {
            queues: self.queues.clone(),
            row: row.try_get("id")?,
            token,
            position: position
                .ok_or_else(|| ResourceError::permanent("the server sent a malformed ctid"))?,
            blocks_others: self.is_exclusive || message.group.is_some(),
            is_uncounted: false.into(),
            _consuming: self.consuming.clone(),
        };
        let earlier = row
            .try_get::<i32, _>("deliveries")?
            .unsigned_abs()
            .saturating_sub(1);
        Ok(Delivery::counted(
            message,
            self.source.clone(),
            earlier,
            claim.hold(),
        ))
    }
}

fn parse_position(ctid: &str) -> Option<(u32, u16)> {
    let (page, item) = ctid.trim_matches(['(', ')']).split_once(',')?;
    Some((page.parse().ok()?, item.parse().ok()?))
}

#[async_trait]
impl Receiver for PgReceiver {
    async fn receive(
        &mut self,
        max: usize,
        wait: Duration,
    ) -> Result<Vec<Delivery>, ResourceError> {
        let deadline = Instant::now() + wait;
        while self.surplus.is_empty() {
            let Claimed {
                deliveries,
                retry_after,
            } = self.claim(max).await?;
            let signal = &self.subscription.signal;
            if !deliveries.is_empty() {
                if deliveries.len() >= max {
                    signal.notify_one();
                }
                self.surplus = deliveries;
            } else if retry_after != Some(Duration::ZERO) {
                let wake_at =
                    retry_after.map_or(deadline, |pause| deadline.min(Instant::now() + pause));
                if timeout_at(wake_at, signal.notified()).await.is_err() && wake_at == deadline {
                    break;
                }
            }
        }
        Ok(self.surplus.drain(..max.min(self.surplus.len())).collect())
    }

    async fn acknowledge(&mut self, deliveries: &[Delivery]) -> Result<(), ResourceError> {
        let queues = &self.subscription.queues;
        let (mut mail, mut script) = (Mail::default(), Script::default());
        deliveries
            .iter()
            .try_for_each(|delivery| mail.acknowledge(queues, delivery))?;
        script.push(&format!(
            "{READ_COMMITTED} set local synchronous_commit = on"
        ));
        mail.write_acknowledgements(&queues.schema, &mut script);
        within(CALL_TIMEOUT, async {
            let mut connection = queues.server.commits.acquire().await?;
            if let Err(failure) = script.run(connection.raw()).await {
                if failure.is_claim_lost() {
                    mail.note_lost();
                }
                return Err(failure.error);
            }
            connection.release();
            mail.note_committed(queues);
            Ok(())
        })
        .await
    }

    async fn is_drained(&mut self) -> Result<bool, ResourceError> {
        let Subscription { queues, queue, .. } = &*self.subscription;
        Ok(!queues
            .exists(&format!("{}.undelayed({queue})", queues.schema))
            .await?)
    }
}
