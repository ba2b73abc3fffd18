//! Finding streams and consumers, and creating those that are missing.

use std::time::Duration;

use handfast_coordinator::ResourceError;
use serde_json::json;

use super::client::{Client, Json, keeps_interest, number};
use crate::{Destination, Source};

/// How long a consumer may be silent before its messages are delivered again.
const ACK_WAIT: Duration = Duration::from_secs(3);

/// A durable consumer.
pub(super) struct Durable {
    pub(super) stream: String,
    /// `STREAM.CONSUMER`, as the API's subjects end.
    pub(super) path: String,
    pub(super) ack_wait: Duration,
    pub(super) max_batch: usize,
}

pub(super) fn subject(destination: &Destination) -> Result<&str, ResourceError> {
    match destination {
        Destination::Queue(name) | Destination::Topic(name)
            if !name.split('.').any(str::is_empty) =>
        {
            Ok(name)
        }
        _ => Err(ResourceError::permanent(format!(
            "{destination} is not a NATS subject: each dot must stand between two words"
        ))),
    }
}

/// The names of streams and consumers can have no dot and no slash.
pub(super) fn name_for(place: &impl ToString) -> String {
    place.to_string().replace('.', "~").replace('/', "+")
}

fn consumer_name(source: &Source) -> String {
    format!("handfast:{}", name_for(source))
}

/// The place in its stream up to which a consumer wants nothing.
pub(super) fn passed(consumer: &Json) -> u64 {
    match number(&consumer["num_ack_pending"]) {
        0 => number(&consumer["delivered"]["stream_seq"]),
        _ => number(&consumer["ack_floor"]["stream_seq"]),
    }
}

impl Client {
    pub(super) async fn find_stream(
        &self,
        destination: &Destination,
    ) -> Result<Option<String>, ResourceError> {
        let subject = subject(destination)?;
        let found = self
            .ask("STREAM.NAMES", json!({ "subject": subject }))
            .await?;
        let stream = found["streams"][0].as_str();
        let is_a_topics = stream == Some(&name_for(&Destination::topic(subject)));
        // A topic's stream would drop a queue's messages, having no subscription for them.
        if is_a_topics && matches!(destination, Destination::Queue(_)) {
            return Err(ResourceError::permanent(format!(
                "{subject} is a topic, and on NATS a queue cannot have a topic's name"
            )));
        }
        Ok(stream.map(str::to_owned))
    }

    pub(super) async fn ensure_stream(
        &self,
        destination: &Destination,
    ) -> Result<String, ResourceError> {
        if let Some(stream) = self.find_stream(destination).await? {
            return Ok(stream);
        }
        let name = name_for(destination);
        let retention = match destination {
            Destination::Topic(_) if keeps_interest(&self.connection().await?) => "interest",
            Destination::Topic(_) => "limits",
            _ => "workqueue",
        };
        let config = json!({
            "name": name,
            "subjects": [subject(destination)?],
            "retention": retention,
            "storage": "file",
            "discard": "new",
        });
        self.ask(&format!("STREAM.CREATE.{name}"), config).await?;
        Ok(name)
    }

    /// The consumer's path and its state.
    pub(super) async fn find_consumer(
        &self,
        source: &Source,
    ) -> Result<Option<(String, Json)>, ResourceError> {
        let Some(stream) = self.find_stream(&source.destination()).await? else {
            return Ok(None);
        };
        let path = format!("{stream}.{}", consumer_name(source));
        let info = self
            .look_up(&format!("CONSUMER.INFO.{path}"), Json::Null)
            .await?;
        Ok(info.map(|info| (path, info)))
    }

    pub(super) async fn ensure_consumer(&self, source: &Source) -> Result<Durable, ResourceError> {
        let (path, info) = match self.find_consumer(source).await? {
            Some(found) => found,
            None => self.create_consumer(source).await?,
        };
        let config = &info["config"];
        let limits_deliveries = config["max_deliver"].as_i64().is_some_and(|most| most > 0);
        if limits_deliveries
            || config["ack_policy"] != "explicit"
            || config["deliver_subject"].is_string()
        {
            return Err(ResourceError::setup(format!(
                "the consumer {path} could lose messages: it must be a pull consumer with \
                 explicit acknowledgement and no max_deliver"
            )));
        }
        let max_batch = config["max_batch"].as_u64().filter(|&most| most > 0);
        Ok(Durable {
            stream: info["stream_name"].as_str().unwrap_or_default().into(),
            path,
            ack_wait: config["ack_wait"]
                .as_u64()
                .map_or(ACK_WAIT, Duration::from_nanos),
            max_batch: max_batch
                .and_then(|most| most.try_into().ok())
                .unwrap_or(usize::MAX),
        })
    }

    async fn create_consumer(&self, source: &Source) -> Result<(String, Json), ResourceError> {
        let (destination, name) = (source.destination(), consumer_name(source));
        let stream = self.ensure_stream(&destination).await?;
        let config = json!({
            "durable_name": name,
            "filter_subject": subject(&destination)?,
            "deliver_policy": if matches!(source, Source::Queue(_)) { "all" } else { "new" },
            "ack_policy": "explicit",
            "ack_wait": ACK_WAIT.as_nanos(),
            "max_ack_pending": -1,
            "max_waiting": 16_384,
        });
        let path = format!("{stream}.{name}");
        let info = self.add_consumer(&stream, &path, &config).await?;
        Ok((path, info))
    }

    pub(super) async fn add_consumer(
        &self,
        stream: &str,
        path: &str,
        config: &Json,
    ) -> Result<Json, ResourceError> {
        let request = json!({ "stream_name": stream, "config": config });
        self.ask(&format!("CONSUMER.DURABLE.CREATE.{path}"), request)
            .await
    }
}
