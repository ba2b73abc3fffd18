//! One transaction's work on the broker, from the buffer to the vote and the decision.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::{Branch, CommitFailure, Content, Finish, Keep, Vote, Work};
use tokio::sync::Mutex;

use super::attempt::{Attempt, Batch};
use super::client::Client;
use super::convert;
use super::failure::Failure;
use super::openwire::{Reply, TxId, Verb, WireXid};
use super::recovery::explain_unknown;
use super::settings::Kind;
use crate::transport::Session;
use crate::{Delivery, Destination, Message};

const XA_OK: i32 = 0;
const XA_RDONLY: i32 = 3;

pub(super) struct BrokerBranch {
    client: Arc<Client>,
    xid: WireXid,
    keep: Option<Keep>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    batch: Batch,
    /// Why a send or an acknowledgement failed, even if user code went on regardless.
    failure: Option<ResourceError>,
    is_ended: bool,
    /// Set from the first write until the broker confirms the outcome.
    attempt: Option<Attempt>,
}

impl State {
    fn check_open(&self) -> Result<(), ResourceError> {
        match self.is_ended {
            true => Err(ResourceError::permanent("the transaction has ended")),
            false => Ok(()),
        }
    }

    fn remember(&mut self, result: Result<(), ResourceError>) -> Result<(), ResourceError> {
        if self.failure.is_none() {
            self.failure = result.clone().err();
        }
        result
    }

    fn end(&mut self) -> Result<(), ResourceError> {
        self.is_ended = true;
        self.failure.clone().map_or(Ok(()), Err)
    }
}

impl BrokerBranch {
    pub fn new(client: Arc<Client>, xid: WireXid, keep: Option<Keep>) -> Self {
        let state = Mutex::default();
        Self {
            client,
            xid,
            keep,
            state,
        }
    }

    /// Writes the work, and `last` right behind it. Gives the reply to `last` once every part of
    /// the work is known to have been accepted, or `None` if there was no work.
    async fn write(&self, state: &mut State, last: Verb) -> Result<Option<Reply>, ResourceError> {
        state.end()?;
        if state.batch.is_empty() {
            return Ok(None);
        }
        let mut batch = std::mem::take(&mut state.batch);
        let lease = batch.connect(&self.client).await?;
        let is_artemis = self.client.settings.kind == Kind::Artemis;
        if is_artemis
            && batch.has_redelivery()
            && self.client.has_been_refused.load(Ordering::Relaxed)
        {
            Box::pin(batch.rehearse(&self.client, &lease)).await?;
        }
        // Artemis rolls a local transaction back when its process dies; a branch would linger.
        let tx = match is_artemis && last != Verb::Prepare && batch.has_one_connection() {
            true => TxId::Local(rand::random_range(1..i64::MAX)),
            false => TxId::Xa(self.xid.clone()),
        };
        let attempt = state
            .attempt
            .insert(Attempt::new(self.client.clone(), lease, tx));
        Ok(Some(attempt.write(&mut batch, last).await?))
    }

    /// Passes the decision on, over the branch's own connection.
    async fn finish(&self, verb: Verb) -> Result<Finish, ResourceError> {
        let mut state = self.state.lock().await;
        state.is_ended = true;
        state.batch = Batch::default();
        let Some(mut attempt) = state.attempt.take() else {
            return Ok(Finish::Done);
        };
        drop(state);
        match attempt.finish(verb).await {
            Ok(()) => Ok(Finish::Done),
            Err(failure) if failure.is_unknown_xid() => {
                Ok(
                    explain_unknown(attempt.connection(), self.client.settings.kind, &self.xid)
                        .await?,
                )
            }
            Err(failure) => Err(failure.into()),
        }
    }
}

#[async_trait]
impl Session for BrokerBranch {
    async fn send(&self, to: Destination, message: Message) -> Result<(), ResourceError> {
        let send = convert::to_send(self.client.settings.kind, &to, message);
        let mut state = self.state.lock().await;
        state.check_open()?;
        let result = async { state.batch.sends.push(send?).await }.await;
        state.remember(result)
    }

    async fn acknowledge(&self, delivery: &Delivery) -> Result<(), ResourceError> {
        let mut state = self.state.lock().await;
        state.check_open()?;
        let result = state.batch.acknowledge(&self.client, delivery);
        state.remember(result)
    }
}

#[async_trait]
impl Branch for BrokerBranch {
    fn work(&self) -> &(dyn Any + Send + Sync) {
        self
    }

    async fn end(&self) -> Result<Work, ResourceError> {
        self.state.lock().await.end()?;
        Ok(Work {
            content: Content::Messages,
            can_prepare: true,
        })
    }

    async fn is_read_only(&self) -> Result<bool, ResourceError> {
        Ok(self.state.lock().await.batch.is_empty())
    }

    async fn prepare(&self) -> Result<Vote, ResourceError> {
        let state = &mut *self.state.lock().await;
        let reply = self.write(state, Verb::Prepare).await?;
        let Some(attempt) = &mut state.attempt else {
            return Ok(Vote::ReadOnly);
        };
        match reply {
            Some(Reply::Integer(XA_OK)) => {
                attempt.must_stay = true;
                attempt.is_followed = self.keep.as_ref().is_some_and(Keep::is_wanted);
                let connection = attempt.connection();
                let is_classic = self.client.settings.kind == Kind::Classic;
                Ok(Vote::Prepared {
                    server: connection.server.clone(),
                    receipt: is_classic.then(|| connection.id.clone()),
                })
            }
            // Classic keeps nothing of a send that has expired, or that its filters route nowhere.
            Some(Reply::Integer(XA_RDONLY)) if attempt.forget_if_only_sends() => {
                state.attempt = None;
                Ok(Vote::ReadOnly)
            }
            _ => Err(ResourceError::unavailable(
                "the broker did not prepare the branch's work",
            )),
        }
    }

    async fn commit(&self) -> Result<Finish, ResourceError> {
        self.finish(Verb::Commit).await
    }

    async fn commit_one_phase(&self) -> Result<(), CommitFailure> {
        let mut state = self.state.lock().await;
        // The commit cannot ride along: Classic would carry it out after refusing some work.
        let written = self.write(&mut state, Verb::End).await;
        let Some(mut attempt) = state.attempt.take() else {
            return written.map(drop).map_err(CommitFailure::RolledBack);
        };
        if let Err(cause) = written {
            // If this fails, dropping the attempt rolls it back.
            let _ = attempt.finish(Verb::Rollback).await;
            return Err(CommitFailure::RolledBack(cause));
        }
        attempt
            .finish(Verb::CommitOnePhase)
            .await
            .map_err(|failure: Failure| {
                match failure.is_rollback_only() || failure.is_unknown_xid() {
                    true => CommitFailure::RolledBack(failure.into()),
                    false => CommitFailure::Unknown(failure.into()),
                }
            })
    }

    async fn rollback(&self) -> Result<Finish, ResourceError> {
        self.finish(Verb::Rollback).await
    }
}
