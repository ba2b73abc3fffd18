//! Removing what every subscription has consumed, from a topic whose server is not trusted to.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use handfast_coordinator::ResourceError;
use serde_json::json;

use super::client::{Client, Json, number};
use super::streams::passed;

const REMOVALS_IN_FLIGHT: usize = 256;

impl Client {
    /// Starts trimming a stream that Handfast made for a topic, unless that is under way.
    pub(super) fn trim(self: &Arc<Self>, stream: &str) {
        let (client, stream) = (self.clone(), stream.to_owned());
        if self.trimming.lock().insert(stream.clone()) {
            self.errands.spawn(async move {
                if let Err(error) = client.remove_consumed(&stream).await {
                    tracing::debug!(stream, %error, "a topic will be trimmed later");
                }
                client.trimming.lock().remove(&stream);
            });
        }
    }

    async fn remove_consumed(&self, name: &str) -> Result<(), ResourceError> {
        // Taken first and kept, since after a restart a place may belong to another message.
        let connection = self.connection().await?;
        let info = self.ask(&format!("STREAM.INFO.{name}"), Json::Null).await?;
        if info["config"]["retention"] != "limits" || number(&info["state"]["messages"]) < 2 {
            return Ok(());
        }
        let consumers = (self.list(&format!("CONSUMER.LIST.{name}"), "consumers")).await?;
        // After a restart, a consumer's floor can pass a message that it is delivering again.
        let is_sure = |it: &Json| it["num_redelivered"] == 0 || it["num_ack_pending"] == 0;
        let is_whole = consumers.len() as u64 >= number(&info["state"]["consumer_count"]);
        let floors = consumers.iter().map(|it| {
            if is_whole && is_sure(it) {
                passed(it)
            } else {
                0
            }
        });
        // A stream that is empty at a crash can lose count, so the last message stays.
        let end = (floors.min().unwrap_or_default().saturating_add(1))
            .min(number(&info["state"]["last_seq"]));
        // A purge would rewrite a file in place, with messages in it that are still wanted.
        let remove = |place: u64| {
            let request = json!({ "seq": place, "no_erase": true }).to_string();
            let subject = format!("$JS.API.STREAM.MSG.DELETE.{name}");
            self.request(&connection, subject, request.into())
        };
        // The answers are not read, since another process may have come first.
        stream::iter(number(&info["state"]["first_seq"])..end)
            .map(remove)
            .buffered(REMOVALS_IN_FLIGHT)
            .map_ok(drop)
            .try_collect()
            .await
    }
}
