use std::time::{Duration, Instant};

use handfast_chaos::Proxy;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

struct Bench {
    proxy: Proxy,
    listener: TcpListener,
}

impl Bench {
    async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Proxy::to_port(listener.local_addr().unwrap().port());
        let proxy = proxy.await.unwrap();
        Self { proxy, listener }
    }

    async fn dial(&self) -> std::io::Result<TcpStream> {
        TcpStream::connect(("127.0.0.1", self.proxy.port())).await
    }

    /// The client's end and the server's.
    async fn connect(&self) -> (TcpStream, TcpStream) {
        let client = self.dial().await.unwrap();
        (client, self.listener.accept().await.unwrap().0)
    }
}

async fn receives(stream: &mut TcpStream, text: &str) {
    let mut bytes = vec![0; text.len()];
    stream.read_exact(&mut bytes).await.unwrap();
    assert_eq!(bytes, text.as_bytes());
}

async fn passes(from: &mut TcpStream, to: &mut TcpStream, text: &str) {
    from.write_all(text.as_bytes()).await.unwrap();
    receives(to, text).await;
}

async fn is_silent(stream: &mut TcpStream) -> bool {
    let wait = Duration::from_millis(100);
    timeout(wait, stream.read_u8()).await.is_err()
}

#[tokio::test]
async fn urls_are_redirected_and_only_loopback_is_a_target() {
    let proxy = Bench::new().await.proxy;
    assert_eq!(
        proxy.url_for("postgres://u:p@127.0.0.1:1/db?x=a@b"),
        format!("postgres://u:p@127.0.0.1:{}/db?x=a@b", proxy.port())
    );
    assert!(Proxy::to("postgres:///db").await.is_err());
}

#[tokio::test]
async fn a_burst_is_one_round_trip() {
    let bench = Bench::new().await;
    let (mut client, mut server) = bench.connect().await;
    passes(&mut client, &mut server, "one").await;
    passes(&mut client, &mut server, "burst").await;
    passes(&mut server, &mut client, "ok").await;
    passes(&mut client, &mut server, "another").await;
    assert_eq!(bench.proxy.round_trips(), 2);
}

#[tokio::test]
async fn a_reply_is_lost_once_even_when_the_pattern_spans_two_reads() {
    let bench = Bench::new().await;
    let lost = bench.proxy.lose_reply("COMMIT");
    let (mut client, mut server) = bench.connect().await;
    passes(&mut client, &mut server, "COM").await;
    passes(&mut client, &mut server, "MIT").await;
    assert!(!lost.has_fired());
    server.write_all(b"ok").await.unwrap();
    lost.fired().await;
    assert!(client.read_u8().await.is_err());

    let (mut client, mut server) = bench.connect().await;
    passes(&mut client, &mut server, "COMMIT").await;
    passes(&mut server, &mut client, "ok").await;
}

#[tokio::test]
async fn a_held_request_arrives_after_its_client_has_gone() {
    let bench = Bench::new().await;
    let held = bench.proxy.hold("PREPARE");
    let (mut client, mut server) = bench.connect().await;
    client.write_all(b"PREPARE").await.unwrap();
    held.fired().await;
    bench.proxy.reset();
    assert!(client.read_u8().await.is_err());
    assert!(is_silent(&mut server).await);

    held.release();
    receives(&mut server, "PREPARE").await;
    server.write_all(b"ok").await.unwrap();
    held.answered().await;
    assert!(server.read_u8().await.is_err());
}

#[tokio::test]
async fn refusal_black_hole_and_delay_last_until_healed() {
    let bench = Bench::new().await;
    let (mut client, mut server) = bench.connect().await;
    bench.proxy.refuse();
    assert!(async { bench.dial().await?.read_u8().await }.await.is_err());

    bench.proxy.delay(Duration::from_millis(50));
    let started = Instant::now();
    passes(&mut client, &mut server, "slow").await;
    passes(&mut server, &mut client, "slow").await;
    assert!(started.elapsed() >= Duration::from_millis(100));

    bench.proxy.black_hole();
    client.write_all(b"late").await.unwrap();
    drop(client);
    assert!(is_silent(&mut server).await);
    bench.proxy.heal();
    receives(&mut server, "late").await;

    let (mut client, mut server) = bench.connect().await;
    passes(&mut client, &mut server, "again").await;
}
