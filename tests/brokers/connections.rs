use std::time::Duration;

use handfast::participant::Enlist;
use handfast::{Broker, ErrorKind, Message};
use handfast_chaos::servers::process::Port;
use handfast_chaos::servers::{ActiveMq, Product};
use handfast_chaos::{PATIENCE, Proxy, eventually};
use tokio::io::AsyncWriteExt;

use crate::support::{Rig, assert_fails, drain, name, next, rigs};

async fn reach(url: &str) -> Result<Vec<Message>, handfast::Error> {
    Broker::open("mq", url)?.browse("anything", 1).await
}

#[tokio::test]
async fn naming_the_wrong_kind_is_caught_at_connect() {
    for rig in rigs().await {
        let (right, wrong) = match rig.is_artemis() {
            true => ("artemis://", "activemq://"),
            false => ("activemq://", "artemis://"),
        };
        let result = reach(&rig.server.url().replace(right, wrong)).await;
        assert_fails(
            result,
            ErrorKind::Setup,
            &format!("start the URL with {right}"),
        );
    }
}

#[tokio::test]
async fn a_wrong_password_is_a_setup_error_and_is_not_printed() {
    for rig in rigs().await {
        let result = reach(&rig.server.url().replace(rig.server.password(), "hunter2")).await;
        assert!(!format!("{result:?}").contains("hunter2"));
        assert_fails(result, ErrorKind::Setup, "SecurityException");
    }
}

#[tokio::test]
async fn another_protocol_on_the_port_is_named() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("activemq://{}", listener.local_addr().unwrap());
    let (result, _socket) = tokio::join!(reach(&url), async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket
            .write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            .await
            .unwrap();
        socket
    });
    assert_fails(result, ErrorKind::Setup, "does not speak OpenWire");
}

#[tokio::test]
async fn a_delivery_past_the_frame_limit_names_the_setting_and_stays_on_the_broker() {
    for direct in rigs().await {
        let queue = direct.queue_of("large", &[&"x".repeat(300_000)]).await;
        let rig = direct.with("?max_frame_size=100000");
        let received = async { rig.mq.consume(&queue).await?.receive().await };
        assert_fails(received.await, ErrorKind::Setup, "max_frame_size");
        drain(&mut direct.consume(&queue).await, 1).await;
    }
}

#[tokio::test]
async fn tls_is_verified_and_can_be_mutual() {
    for &product in Product::covered() {
        let server = ActiveMq::builder(product).tls().start().await.unwrap();
        let ([tls, mutual], pem) = (server.tls_urls().try_into().unwrap(), server.certificate());
        let ca = format!("tls_ca={}", pem.display());
        let identity = format!("tls_cert={0}&tls_key={0}", pem.display());
        for url in [format!("{tls}?{ca}"), format!("{mutual}?{ca}&{identity}")] {
            let rig = Rig::at(&server, &url);
            let queue = rig.queue_of("secret", &[&"x".repeat(1 << 20)]).await;
            drain(&mut rig.consume(&queue).await, 1).await;
        }
        assert_fails(
            reach(&format!("{tls}?tls=true")).await,
            ErrorKind::Setup,
            "certificate",
        );
        let other_name = tls.replace("127.0.0.1", "localhost");
        assert_fails(
            reach(&format!("{other_name}?{ca}")).await,
            ErrorKind::Setup,
            "not valid for name",
        );
        for url in [
            tls,
            format!("{mutual}?{ca}"),
            format!("{}?{ca}&timeout=2", server.url()),
        ] {
            reach(&url).await.unwrap_err();
        }
    }
}

#[tokio::test]
async fn failover_moves_on_from_dead_and_silent_hosts_and_finishes_a_prepared_branch() {
    for direct in rigs().await {
        let (port, closed) = (direct.server.port(), Port::reserve().unwrap());
        let proxy = async || Proxy::to_port(port).await.unwrap();
        let (silent, primary, backup) = (proxy().await, proxy().await, proxy().await);
        silent.black_hole();
        backup.refuse();
        let ports = [
            closed.number(),
            silent.port(),
            primary.port(),
            backup.port(),
        ];
        let hosts = ports.map(|port| format!("127.0.0.1:{port}")).join(",");
        let url = direct
            .server
            .url()
            .replace(&format!("127.0.0.1:{port}"), &hosts);
        let rig = Rig::at(direct.server, &format!("{url}?timeout=5"));

        let (input, output) = (rig.queue_of("in", &["1", "2"]).await, name("out"));
        let mut consumer = rig.consume(&input).await;
        let test = rig
            .branch(&[&next(&mut consumer).await], &[(&output, "1")])
            .await;
        test.prepare().await.unwrap();
        primary.refuse();
        primary.reset();
        backup.heal();
        assert!(test.branch.commit().await.is_err());
        rig.mq
            .participant()
            .commit(&test.context.xid, None)
            .await
            .unwrap();
        assert_eq!(next(&mut consumer).await.body.as_text(), Some("2"));
        assert_eq!(rig.waiting(&output).await, ["1"]);
    }
}

#[tokio::test]
async fn keep_alives_hold_an_idle_connection_and_expose_a_silent_one() {
    let trials = rigs().await.map(async |direct| {
        let (rig, proxy) = direct.proxied("?timeout=4").await;
        let mut consumer = rig.consume(&direct.queue_of("idle", &["m"]).await).await;
        let delivery = next(&mut consumer).await;
        // The brokers start to watch after ten seconds.
        assert!(
            consumer
                .receive_batch(1, Duration::from_secs(16))
                .await
                .unwrap()
                .is_empty()
        );
        assert!(delivery.is_held());
        proxy.black_hole();
        assert_fails(
            consumer.receive_batch(1, PATIENCE).await,
            ErrorKind::Unavailable,
            "silent",
        );
        proxy.heal();
        assert!(next(&mut consumer).await.is_redelivered());
    });
    futures_util::future::join_all(trials).await;
}

#[tokio::test]
async fn attempts_back_off_during_an_outage_and_succeed_after_it() {
    for direct in rigs().await {
        let (rig, proxy) = direct.proxied("").await;
        proxy.refuse();
        let started = std::time::Instant::now();
        for _ in 0..7 {
            assert_fails(
                rig.mq.consume("q").await,
                ErrorKind::Unavailable,
                "127.0.0.1",
            );
        }
        assert!(started.elapsed() > Duration::from_millis(700));
        proxy.heal();
        eventually("a connection", async || rig.mq.consume("q").await.is_ok()).await;
    }
}
