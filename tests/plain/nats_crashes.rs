//! What a crash of NATS leaves on its disk. The server saves a stream and its consumers at
//! different times, so most of these tests put back an earlier copy of one of them.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use handfast::{Destination, ErrorKind, Message, Source, Trigger, sqlx};
use handfast_chaos::servers::Nats;
use handfast_chaos::{PATIENCE, eventually};
use serde_json::json;

use crate::support::{Service, on, store, texts};

const MESSAGES: &str = "msgs";
const CONSUMERS: &str = "obs";

struct Scene<'a> {
    server: &'a Nats,
    service: Service,
    /// The queue, or the subscriptions.
    sources: Vec<Source>,
}

async fn on_a_queue(test: impl AsyncFn(&Scene)) {
    on_own_server(&[], test).await;
}

async fn on_own_server(subscriptions: &[&str], test: impl AsyncFn(&Scene)) {
    let server = Nats::start().await.unwrap();
    on(server.url(), async |service| {
        let subscribed = |name: &&str| Source::subscription(&service.queue, *name);
        let sources = match subscriptions {
            [] => vec![Source::from(&service.queue)],
            names => names.iter().map(subscribed).collect(),
        };
        for source in &sources {
            service.mq.consume(source.clone()).await.unwrap();
        }
        let server = &server;
        test(&Scene {
            server,
            service,
            sources,
        })
        .await;
    })
    .await;
}

impl Scene<'_> {
    fn destination(&self) -> Destination {
        self.sources[0].destination()
    }

    fn stream(&self) -> String {
        self.destination().to_string().replace('.', "~")
    }

    async fn send(&self, range: std::ops::Range<i32>) {
        let messages = texts(range).into_iter().map(Message::text);
        self.service.send(self.destination(), messages).await;
        self.service.mq.flush().await.unwrap();
    }

    /// Runs a shell command in the stream's folder while the server is down.
    async fn tamper(&self, script: &str) {
        self.server.stop().await.unwrap();
        let mut shell = Command::new("sh");
        shell.current_dir(self.server.streams().join(self.stream()));
        assert!(shell.args(["-ec", script]).status().unwrap().success());
        self.server.restart().await.unwrap();
        let is_back = async || self.service.mq.browse("nothing", 1).await.is_ok();
        eventually("the service to reconnect", is_back).await;
    }

    async fn save(&self, part: &str, copy: &str) {
        self.tamper(&format!("cp -a {part} ../../{copy}")).await;
    }

    async fn restore(&self, copies: &[(&str, &str)]) {
        let steps =
            (copies.iter()).map(|(part, copy)| format!("rm -r {part}; cp -a ../../{copy} {part};"));
        self.tamper(&steps.collect::<String>()).await;
    }

    /// Runs a serial trigger on each source in turn, and returns the rows that each added.
    async fn drain(&self) -> Vec<Vec<String>> {
        let mut added = Vec::new();
        for source in &self.sources {
            let before = self.service.rows().await.len();
            let trigger = Trigger::new("store")
                .from(&self.service.mq, source.clone())
                .state(self.service.clone());
            let running = (trigger.batch(16).until_empty()).start(&self.service.coordinator, store);
            running.await.unwrap().wait().await.unwrap();
            added.push(self.service.rows().await.split_off(before));
        }
        added
    }

    async fn assert_each_gets(&self, expected: Vec<String>) {
        assert_eq!(self.drain().await, vec![expected; self.sources.len()]);
    }

    async fn stored(&self) -> u64 {
        let call = format!("STREAM.INFO.{}", self.stream());
        let info = self.service.ask_nats(&call, json!({})).await;
        info["state"]["messages"].as_u64().unwrap()
    }

    async fn assert_nothing_is_left(&self) {
        eventually("the stream to be empty", async || self.stored().await == 0).await;
    }

    /// Acknowledges these places in the queue, behind the service's back.
    async fn acknowledge(&self, places: std::ops::Range<u32>) {
        let (client, stream) = (self.service.nats().await, self.stream());
        for place in places {
            let subject = format!("$JS.ACK.{stream}.handfast:{stream}.1.{place}.{place}.0.0");
            client.request(subject, "+ACK".into()).await.unwrap();
        }
    }

    async fn take_all(&self, count: usize) -> Vec<handfast::Delivery> {
        let mut consumer = self.service.consumer().await;
        let held = consumer.receive_batch(count, PATIENCE).await.unwrap();
        assert_eq!(held.len(), count);
        held
    }
}

#[tokio::test]
async fn messages_arrive_in_order_after_a_stream_has_lost_count() {
    on_a_queue(async |scene| {
        scene.save(MESSAGES, "empty").await;
        scene.send(0..10).await;
        scene.assert_each_gets(texts(0..10)).await;
        // First the new messages stay behind the consumers' place, and then they pass it.
        for sent in [10..15, 15..40] {
            scene.restore(&[(MESSAGES, "empty")]).await;
            scene.send(sent.clone()).await;
            scene.assert_each_gets(texts(sent)).await;
            scene.assert_nothing_is_left().await;
        }
    })
    .await;
}

#[tokio::test]
async fn consumed_messages_that_come_back_are_removed_without_a_second_effect() {
    on_a_queue(async |scene| {
        scene.send(0..10).await;
        scene.save(MESSAGES, "full").await;
        scene.assert_each_gets(texts(0..10)).await;
        scene.restore(&[(MESSAGES, "full")]).await;
        scene.assert_each_gets(Vec::new()).await;
        scene.assert_nothing_is_left().await;
    })
    .await;
}

/// Chaos seed 201 ended with the server's log full of such messages.
#[tokio::test]
async fn a_consumer_that_awaits_removed_messages_moves_on() {
    on_a_queue(async |scene| {
        scene.send(0..200).await;
        let held = scene.take_all(200).await;
        scene.save(MESSAGES, "all").await;
        scene.save(CONSUMERS, "all-held").await;
        scene.acknowledge(2..201).await;
        scene.save(MESSAGES, "first-only").await;
        (scene.restore(&[(MESSAGES, "all"), (CONSUMERS, "all-held")])).await;
        scene.acknowledge(1..2).await;
        scene.restore(&[(MESSAGES, "first-only")]).await;
        drop(held);

        scene.send(200..210).await;
        for rows in scene.drain().await {
            // Newer servers remove the first as they start, since it was acknowledged.
            assert_eq!(
                rows.strip_prefix(&["0".to_owned()]).unwrap_or(&rows),
                texts(200..210)
            );
        }
        scene.assert_nothing_is_left().await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumer_that_another_process_is_deleting_is_not_a_setup_error() {
    on_a_queue(async |scene| {
        let (rival, stream) = (scene.service.nats().await, scene.stream());
        let removal = format!("$JS.API.CONSUMER.DELETE.{stream}.handfast:{stream}");
        let is_over = AtomicBool::new(false);
        let deleting = async {
            let mut deleted = 0;
            while deleted < 300 {
                let reply = rival.request(removal.clone(), "".into()).await.unwrap();
                let reply: serde_json::Value = serde_json::from_slice(&reply.payload).unwrap();
                deleted += u32::from(reply["success"] == true);
            }
            is_over.store(true, Ordering::Relaxed);
        };
        let opening = async || {
            while !is_over.load(Ordering::Relaxed) {
                if let Err(error) = scene.service.mq.consume(&scene.service.queue).await {
                    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
                }
            }
        };
        tokio::join!(deleting, opening(), opening(), opening());
    })
    .await;
}

/// Server 2.9.10 stops counting a subject's messages once the first of their files is gone.
#[tokio::test]
async fn a_sound_consumer_with_a_large_backlog_is_left_alone() {
    on_a_queue(async |scene| {
        let (service, stream) = (&scene.service, scene.stream());
        let large = (0..24).map(|_| Message::bytes(vec![0; 500_000]));
        service.send(&service.queue, large).await;
        service.mq.flush().await.unwrap();
        for _ in 0..24 {
            let mut consumer = service.consumer().await;
            let delivery = consumer.receive().await.unwrap();
            consumer.acknowledge(&[delivery]).await.unwrap();
        }
        let call = format!("CONSUMER.INFO.{stream}.handfast:{stream}");
        let info = service.ask_nats(&call, json!({})).await;
        assert_eq!(info["delivered"]["consumer_seq"], 24, "it was replaced");
    })
    .await;
}

#[tokio::test]
async fn an_acknowledgement_from_before_a_restart_removes_no_other_message() {
    on_a_queue(async |scene| {
        scene.save(MESSAGES, "empty").await;
        scene.save(CONSUMERS, "idle").await;
        scene.send(0..1).await;
        let held = scene.take_all(1).await;
        (scene.restore(&[(MESSAGES, "empty"), (CONSUMERS, "idle")])).await;
        scene.send(1..2).await;
        let other = scene.take_all(1).await;
        scene.service.take(&held[0]).await.unwrap();
        drop(other);
        scene.assert_each_gets(texts(1..2)).await;
    })
    .await;
}

#[tokio::test]
async fn a_subscription_that_has_never_run_keeps_its_messages_through_restarts() {
    on_own_server(&["a", "b", "c", "d"], async |scene| {
        scene.send(0..10).await;
        let only = |sources: &[Source]| Scene {
            sources: sources.to_vec(),
            service: scene.service.clone(),
            ..*scene
        };
        only(&scene.sources[..3])
            .assert_each_gets(texts(0..10))
            .await;
        // Whether server 2.9.10 overlooks it is a matter of chance.
        for _ in 0..8 {
            scene.tamper("true").await;
        }
        only(&scene.sources[3..])
            .assert_each_gets(texts(0..10))
            .await;
        // An old server's topic keeps its last message.
        eventually("the topic to be trimmed", async || {
            scene.stored().await <= 1
        })
        .await;
    })
    .await;
}

#[tokio::test]
async fn a_server_that_is_killed_again_and_again_loses_nothing() {
    const KILLS: usize = 10;
    let test = async |scene: &Scene| {
        let (service, is_calm, mut sent) = (&scene.service, AtomicBool::new(false), 0);
        let mut triggers = Vec::new();
        for (at, source) in scene.sources.iter().enumerate() {
            let trigger = Trigger::new(&format!("store-{at}")).from(&service.mq, source.clone());
            let trigger = trigger.state(service.clone()).concurrency(3).batch(8);
            triggers.push(trigger.start(&service.coordinator, store).await.unwrap());
        }
        let count = async || {
            let count = sqlx::query_scalar::<_, i64>("select count(*) from t");
            count.fetch_one(service.db.pool()).await.unwrap()
        };
        let sending = async {
            while !is_calm.load(Ordering::Relaxed) {
                let messages = texts(sent..sent + 3).into_iter().map(Message::text);
                service.send(scene.destination(), messages).await;
                sent += 3;
                // The stream should often be empty, since a kill then does the most harm.
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let killing = async {
            for _ in 0..KILLS {
                let before = count().await;
                eventually("work to resume", async || count().await > before + 20).await;
                tokio::time::sleep(Duration::from_millis(rand::random_range(0..200))).await;
                scene.server.restart().await.unwrap();
            }
            is_calm.store(true, Ordering::Relaxed);
        };
        tokio::join!(sending, killing);
        let mut expected = vec![texts(0..sent); scene.sources.len()].concat();
        eventually("every message", async || {
            count().await >= expected.len() as i64
        })
        .await;
        eventually("the stream to empty", async || scene.stored().await <= 1).await;
        let mut rows = service.rows().await;
        rows.sort();
        expected.sort();
        assert_eq!(rows, expected);
    };
    tokio::join!(on_a_queue(&test), on_own_server(&["a", "b"], &test));
}
