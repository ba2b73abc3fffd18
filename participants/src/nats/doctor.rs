//! What the doctor says of the account's streams.

use std::time::Duration;

use handfast_coordinator::ResourceError;
use handfast_coordinator::admin::Finding;

use super::client::{Client, Json, keeps_interest};

/// A send whose confirm was lost is repeated within about this long, unless a server stays down.
const SAFE_WINDOW: Duration = Duration::from_secs(60);

pub(super) async fn findings(client: &Client) -> Result<Vec<Finding>, ResourceError> {
    let streams = client.list("STREAM.LIST", "streams").await?;
    let mut configs: Vec<_> = streams.iter().map(|it| it["config"].clone()).collect();
    // Key-value buckets and object stores are streams too.
    configs.retain(|config| {
        config["subjects"][0]
            .as_str()
            .is_some_and(|it| !it.starts_with('$'))
    });
    let summary = match configs.iter().map(window).min() {
        Some(shortest) => {
            format!("JetStream's duplicate window is at least {shortest:?} on every stream")
        }
        None => "JetStream has no streams yet; a new one gets the server's duplicate window".into(),
    };
    let is_old = !keeps_interest(&client.connection().await?);
    let warnings = configs.iter().flat_map(|config| warnings(config, is_old));
    Ok([Finding::ok(summary)].into_iter().chain(warnings).collect())
}

fn window(config: &Json) -> Duration {
    Duration::from_nanos(config["duplicate_window"].as_u64().unwrap_or_default())
}

fn warnings(config: &Json, is_server_old: bool) -> Vec<Finding> {
    let (name, window) = (config["name"].as_str().unwrap_or_default(), window(config));
    let is_set = |limit: &str| config[limit].as_i64().is_some_and(|value| value > 0);
    let is_bounded = is_set("max_msgs") || is_set("max_bytes");
    let checks = [
        (
            window < SAFE_WINDOW,
            format!("has a duplicate window of {window:?}, so other programs may see a send twice"),
            format!("nats stream edit {name} --dupe-window=2m"),
        ),
        (
            is_server_old && config["retention"] == "interest",
            "has interest retention, which can lose messages when this server restarts".into(),
            "upgrade NATS to 2.10 or later".into(),
        ),
        (
            config["storage"] == "memory",
            "is kept in memory, so a restart loses its messages".into(),
            format!("create {name} again with --storage=file"),
        ),
        (
            is_set("max_age")
                || is_set("max_msgs_per_subject")
                || (is_bounded && config["discard"] == "old"),
            "discards old messages, consumed or not".into(),
            format!("nats stream edit {name} --discard=new --max-age=0 --max-msgs-per-subject=-1"),
        ),
    ];
    let failed = checks.into_iter().filter(|(is_found, ..)| *is_found);
    failed
        .map(|(_, problem, fix)| Finding::warning(format!("the stream {name} {problem}"), fix))
        .collect()
}
