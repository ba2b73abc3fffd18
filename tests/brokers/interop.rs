//! Apache's own Java client on the other end, in both directions.

use std::collections::BTreeMap;

use handfast::{Body, Destination, Message, Redeliveries, Value};
use handfast_chaos::servers::Product;
use handfast_chaos::servers::process::Process;

use crate::support::{Rig, drain, name, next, rigs};

const TRICKY: &str = "zażółć \0 🦀";

/// The same as the catalogue in Peer.java, but for the two bodies that only Java can write.
fn catalogue(value: &str) -> Vec<Message> {
    let values = [
        ("bool", true.into()),
        ("byte", Value::Byte(-8)),
        ("short", Value::Short(-16)),
        ("int", Value::Int(-32)),
        ("long", i64::MIN.into()),
        ("float", 0.1_f32.into()),
        ("double", 0.1_f64.into()),
        ("string", value.into()),
        ("big", value.repeat(12_000).into()),
        ("null", Value::Null),
    ];
    let mut map = BTreeMap::from(values.map(|(name, value)| (name.to_owned(), value)));
    let mut headers = Message::text(TRICKY)
        .with_correlation_id(TRICKY)
        .with_document_type("Order")
        .with_reply_to(Destination::topic("replies"))
        .with_group("group")
        .with_id("order-1")
        .with_errors_to("support")
        .with_activation("checkout");
    headers.envelope.event_id = Some(42);
    headers.envelope.pub_id = Some("shop".into());
    headers.envelope.tag = Some(5);
    headers.properties = map.clone();
    map.insert("char".into(), Value::Char(0x17c));
    map.insert("bytes".into(), vec![0, 255].into());
    let messages = [
        headers,
        Message::new(Body::Map(map)),
        Message::bytes((0..5 << 20).map(|i| (i % 251) as u8).collect::<Vec<_>>()),
        Message::text("x".repeat(5 << 20)),
        Message::new(Body::Empty),
        Message::text(""),
        Message::bytes(Vec::new()),
        Message::new(Body::Map(BTreeMap::new())),
    ];
    messages.map(|message| message.with_priority(7)).into()
}

struct Peer {
    home: Process,
    class_path: String,
}

impl Peer {
    async fn compile() -> Self {
        let (home, jars) = (
            Process::new("jms").unwrap(),
            Product::Classic.class_path().unwrap(),
        );
        let mut source = include_str!("Peer.java").to_owned();
        if jars.contains("/usr/share/activemq/") {
            // Version 5 knows JMS by its old name.
            source = source.replace("jakarta.jms", "javax.jms");
        }
        home.write("Peer.java", source).unwrap();
        let mut javac = home.command("javac");
        javac.args([
            "-J-XX:TieredStopAtLevel=1",
            "-proc:none",
            "-cp",
            &jars,
            "Peer.java",
        ]);
        home.run(&mut javac).await.unwrap();
        let class_path = format!(".:{jars}");
        Self { home, class_path }
    }

    async fn run(&self, task: &str, rig: &Rig<'_>, prefix: &str) {
        let (port, is_artemis) = (rig.server.port().to_string(), rig.is_artemis().to_string());
        let mut java = self.home.command("java");
        java.args([
            "-XX:TieredStopAtLevel=1",
            "-XX:+UseSerialGC",
            "-cp",
            &self.class_path,
        ]);
        java.args([
            "Peer",
            task,
            &port,
            rig.server.password(),
            prefix,
            &is_artemis,
        ]);
        self.home
            .run(&mut java)
            .await
            .unwrap_or_else(|error| panic!("{error}"));
    }
}

#[tokio::test]
async fn java_and_handfast_read_each_others_messages_and_counts() {
    let peer = Peer::compile().await;
    for rig in rigs().await {
        let prefix = name("jms");
        peer.run("send", &rig, &prefix).await;
        for is_compressed in [false, true] {
            let queue = |role| format!("{prefix}.{is_compressed}.{role}");
            let ours = catalogue(if rig.is_artemis() {
                "zażółć"
            } else {
                TRICKY
            });
            let mut theirs =
                drain(&mut rig.consume(&queue("from-java")).await, ours.len() + 2).await;
            let opaque = theirs.split_off(ours.len());
            for (index, (mut theirs, ours)) in theirs.into_iter().zip(&ours).enumerate() {
                if ours.id.is_none() {
                    assert!(theirs.id.take().unwrap().starts_with("ID:"));
                }
                assert!(
                    theirs == *ours,
                    "{:?} {index}: {:.900}",
                    rig.server,
                    format!("{theirs:?}")
                );
            }
            for (message, expected) in opaque.iter().zip(["openwire/object", "openwire/stream"]) {
                assert!(
                    matches!(&message.body, Body::Opaque { kind, .. } if kind.starts_with(expected))
                );
            }
            rig.send(queue("to-java"), [ours, opaque].concat())
                .await
                .unwrap();

            // Java failed once. Failing here makes its next delivery the third.
            let again = next(&mut rig.consume(&queue("again")).await).await;
            assert_eq!(again.redeliveries(), Redeliveries::Count(1));
        }
        rig.mq.close().await;
        peer.run("check", &rig, &prefix).await;
    }
}
