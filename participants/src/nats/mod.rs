//! NATS JetStream. A queue or a topic is a subject in a stream, and each is read through a
//! durable pull consumer.

mod client;
mod convert;
mod doctor;
mod mending;
mod receiver;
mod streams;
mod trimming;

use std::sync::Arc;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::StreamExt;
use handfast_coordinator::ResourceError;
use handfast_coordinator::admin::Finding;
use serde_json::json;

use self::client::{Client, Json, answer_in, failure};
use self::receiver::NatsReceiver;
use crate::plain::{Parcel, Plain, PlainReceiver};
use crate::{ConsumerOptions, Destination, Message, Source};

struct Nats(Arc<Client>);

/// The client for a `nats://` URL. Nothing connects yet.
pub(crate) fn open(url: url::Url) -> Result<Arc<dyn Plain>, String> {
    Ok(Arc::new(Nats(Arc::new(Client::new(url)?))))
}

#[async_trait]
impl Plain for Nats {
    async fn ping(&self) -> Result<(), ResourceError> {
        self.0.ask("INFO", Json::Null).await.map(drop)
    }

    async fn publish(&self, to: &Destination, parcels: &mut [Parcel]) -> Result<(), ResourceError> {
        let outgoing: Result<Vec<_>, _> = parcels.iter().map(convert::outgoing).collect();
        let outgoing = outgoing?;
        let stream = self.0.ensure_stream(to).await?;
        if let Destination::Topic(_) = to {
            let info = self
                .0
                .ask(&format!("STREAM.INFO.{stream}"), Json::Null)
                .await?;
            let retention = &info["config"]["retention"];
            let is_for_subscriptions = retention == "interest" || stream == streams::name_for(to);
            // The first would hand it to a queue's consumer. The second would confirm it and drop it.
            if retention == "workqueue"
                || (is_for_subscriptions && info["state"]["consumer_count"] == 0)
            {
                return Err(ResourceError::permanent(format!(
                    "{to} has no subscription"
                )));
            }
        }
        let (connection, subject) = (self.0.connection().await?, streams::subject(to)?);
        let inbox = connection.new_inbox();
        let mut replies = (connection.subscribe(format!("{inbox}.*")).await).map_err(failure)?;
        let (mut awaited, mut outcome) = (0, Ok(()));
        for (at, (headers, body)) in outgoing.into_iter().enumerate() {
            let (subject, reply) = (subject.to_owned(), format!("{inbox}.{at}"));
            let sent = connection.publish_with_reply_and_headers(subject, reply, headers, body);
            if let Err(error) = sent.await {
                outcome = Err(match error.kind() {
                    async_nats::client::PublishErrorKind::Send => failure(error),
                    _ => ResourceError::permanent(error),
                });
                break;
            }
            awaited += 1;
        }
        for _ in 0..awaited {
            let reply = self.0.reply_on(&connection, replies.next()).await?;
            let reply = reply.ok_or_else(|| failure("the connection closed"))?;
            let at = (reply.subject.rsplit('.').next()).and_then(|at| at.parse::<usize>().ok());
            match (answer_in(&reply), at.and_then(|at| parcels.get_mut(at))) {
                (Ok(answer), Some(parcel)) if answer["seq"].is_u64() => parcel.is_confirmed = true,
                (Ok(_), _) => {
                    outcome = outcome.and(Err(failure("something other than JetStream answered")))
                }
                (Err(error), _) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    async fn consume(
        &self,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Result<Box<dyn PlainReceiver>, ResourceError> {
        Ok(Box::new(
            NatsReceiver::open(&self.0, source, options).await?,
        ))
    }

    async fn unsubscribe(&self, topic: &str, name: &str) -> Result<(), ResourceError> {
        if let Some((path, _)) = self
            .0
            .find_consumer(&Source::subscription(topic, name))
            .await?
        {
            self.0
                .look_up(&format!("CONSUMER.DELETE.{path}"), Json::Null)
                .await?;
        }
        Ok(())
    }

    async fn browse(&self, queue: &str, limit: usize) -> Result<Vec<Message>, ResourceError> {
        let mut messages = Vec::new();
        let Some(stream) = self.0.find_stream(&queue.into()).await? else {
            return Ok(messages);
        };
        // A stream that is no work queue still has what was consumed.
        let consumer = self.0.find_consumer(&queue.into()).await?;
        let floor = consumer.and_then(|(_, info)| info["ack_floor"]["stream_seq"].as_u64());
        let (mut last, get) = (floor.unwrap_or(0), format!("STREAM.MSG.GET.{stream}"));
        while messages.len() < limit {
            let request = json!({ "seq": last + 1, "next_by_subj": queue });
            let Some(answer) = self.0.look_up(&get, request).await? else {
                break;
            };
            let stored = &answer["message"];
            let bytes =
                |field: &str| BASE64_STANDARD.decode(stored[field].as_str().unwrap_or_default());
            let (head, body) = (
                bytes("hdrs").map_err(failure)?,
                bytes("data").map_err(failure)?,
            );
            let head = String::from_utf8_lossy(&head);
            let headers = head.lines().skip(1).filter_map(|line| line.split_once(':'));
            messages.push(convert::incoming(headers, body).0);
            last = stored["seq"]
                .as_u64()
                .ok_or_else(|| failure("a stored message has no number"))?;
        }
        Ok(messages)
    }

    /// A queue counts as subscribed to from its first consumer on, even while that one is down.
    async fn has_consumer(&self, queue: &str) -> Result<Option<bool>, ResourceError> {
        Ok(Some(self.0.find_consumer(&queue.into()).await?.is_some()))
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, ResourceError> {
        doctor::findings(&self.0).await
    }

    async fn close(&self) {
        self.0.close().await;
    }
}
