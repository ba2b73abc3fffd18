//! Mending a work queue whose stream and consumer disagree.
//!
//! A server saves each of them at its own pace, so a crash can set either one back. The stream may
//! then have consumed messages again, lack some that the consumer awaits, or give new ones the
//! numbers that the consumer has passed. The last two stop deliveries.
//!
//! A new consumer delivers all that the stream has, and the history drops what has taken effect.
//! The stream keeps its messages meanwhile, so processes may do this at once, and stop at any step.

use std::time::Duration;

use handfast_coordinator::ResourceError;
use serde_json::json;
use tokio::time::sleep;

use super::client::{Client, Json, number};
use super::streams::{Durable, passed};

/// The server is not read in one instant, so a symptom counts only if it is seen again, unchanged.
const LATER_LOOKS: usize = 2;
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, PartialEq)]
enum Symptom {
    /// The consumer has passed the stream's first message.
    PassedOver { place: u64 },
    /// The consumer is past the end of the stream.
    Rewound,
    /// The stream has more or fewer messages than an idle consumer expects.
    Miscounted { surplus: i128, deliveries: u64 },
}

/// How many messages a consumer still wants, and how many deliveries it has made.
fn tally(consumer: &Json) -> (i128, u64) {
    let wanted = ["num_pending", "num_ack_pending"].map(|it| i128::from(number(&consumer[it])));
    let deliveries = number(&consumer["delivered"]["consumer_seq"]);
    (wanted.iter().sum(), deliveries)
}

impl Client {
    pub(super) async fn mend(&self, durable: &Durable, subject: &str) -> Result<(), ResourceError> {
        let Durable { stream, path, .. } = durable;
        let Some((symptom, consumer)) = self.lasting_symptom(durable, subject).await? else {
            return Ok(());
        };
        let removal = format!("CONSUMER.DELETE.{path}");
        self.look_up(&removal, Json::Null).await?;
        self.add_consumer(stream, path, &consumer["config"]).await?;
        tracing::warn!(
            consumer = path,
            ?symptom,
            "replaced a consumer that a crash of NATS had damaged"
        );
        Ok(())
    }

    async fn lasting_symptom(
        &self,
        durable: &Durable,
        subject: &str,
    ) -> Result<Option<(Symptom, Json)>, ResourceError> {
        let (mut seen, mut repeats) = (self.look(durable, subject).await?, 0);
        // A rewound stream that fills meanwhile changes its symptom once.
        for _ in 0..2 * LATER_LOOKS {
            let Some((earlier, _)) = seen else { break };
            sleep(LOOK_INTERVAL).await;
            seen = self.look(durable, subject).await?;
            let is_same = seen.as_ref().is_some_and(|(it, _)| *it == earlier);
            repeats = if is_same { repeats + 1 } else { 0 };
            if repeats == LATER_LOOKS {
                return Ok(seen);
            }
        }
        Ok(None)
    }

    async fn look(
        &self,
        durable: &Durable,
        subject: &str,
    ) -> Result<Option<(Symptom, Json)>, ResourceError> {
        let about_consumer = format!("CONSUMER.INFO.{}", durable.path);
        let consumer = self.ask(&about_consumer, Json::Null).await?;
        let about_stream = format!("STREAM.INFO.{}", durable.stream);
        let stream = (self.ask(&about_stream, json!({ "subjects_filter": subject }))).await?;
        let (config, state) = (&stream["config"], &stream["state"]);
        // Replicas mend each other, and may lag.
        if config["retention"] != "workqueue"
            || number(&config["num_replicas"]) > 1
            || consumer["config"]["filter_subject"] != subject
        {
            return Ok(None);
        }
        // Server 2.9.10 leaves a subject out once the first of its files is gone.
        let count = match config["subjects"] == json!([subject]) {
            true => state["messages"].as_u64(),
            false => state["subjects"][subject].as_u64(),
        };
        let (place, (wanted, deliveries)) = (number(&state["first_seq"]), tally(&consumer));
        let surplus = count.map_or(0, |count| i128::from(count) - wanted);
        let is_all_ours = count.is_some_and(|count| count > 0 && state["messages"] == count);
        let symptom = if is_all_ours && passed(&consumer) >= place {
            Symptom::PassedOver { place }
        } else if number(&state["last_seq"]) < number(&consumer["delivered"]["stream_seq"]) {
            Symptom::Rewound
        } else if surplus != 0
            && tally(&self.ask(&about_consumer, Json::Null).await?) == (wanted, deliveries)
        {
            Symptom::Miscounted {
                surplus,
                deliveries,
            }
        } else {
            return Ok(None);
        };
        Ok(Some((symptom, consumer)))
    }
}
