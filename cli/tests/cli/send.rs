use handfast_chaos::servers::process::Signal;
use handfast_chaos::{Proxy, eventually};
use handfast_coordinator::TransactionId;

use crate::project::{Project, numbers};

#[tokio::test]
async fn a_file_saved_on_windows_gives_the_same_messages() {
    let project = Project::new().await;
    project.write(
        "windows.txt",
        "\u{feff}a\r\n\r\n  \r\n b'; \\ 🙂 \r\n\u{feff}c",
    );
    project.run("send mq/in windows.txt", "").await.succeeded();
    assert_eq!(project.drain().await, "a\n b'; \\ 🙂 \nc\n");
}

#[tokio::test]
async fn a_bad_last_line_sends_nothing() {
    let project = Project::new().await;
    // Enough that earlier lines have reached the server by then.
    let lines = format!("{}\n", "x".repeat(10_000)).repeat(1000);
    let outcome = project
        .run("send mq/in", [lines.as_bytes(), b"\xff\n"].concat())
        .await;
    outcome.failed(1, "line 1001: not valid UTF-8\nnothing was sent");
    project
        .run("send mq/in none.txt", "")
        .await
        .failed(1, "cannot read none.txt");
    project.run("send mq/in /dev/null", "").await.succeeded();
    assert_eq!(project.drain().await, "");
}

#[tokio::test]
async fn many_lines_arrive_in_order() {
    let project = Project::new().await;
    project.send(numbers(2000)).await;
    assert_eq!(project.drain().await, numbers(2000));
}

#[tokio::test]
async fn no_transaction_is_open_while_input_trickles_in() {
    let project = Project::new().await;
    let mut send = project.spawn("send mq/in");
    // More than a pipe or a branch's buffer holds, so most of it has been read.
    send.write(format!("{}\n", "x".repeat(100_000)).repeat(100))
        .await
        .unwrap();
    let pool = sqlx::PgPool::connect(&project.url).await.unwrap();
    eventually("no open transaction", async || {
        let open = "select count(*) from pg_stat_activity
                    where datname = current_database() and state = 'idle in transaction'";
        sqlx::query_scalar::<_, i64>(open)
            .fetch_one(&pool)
            .await
            .unwrap()
            == 0
    })
    .await;
    send.write("last").await.unwrap();
    send.close_input();
    send.succeeds().await.unwrap();
    assert_eq!(project.drain().await.lines().count(), 101);
}

async fn behind_proxy() -> (Project, Proxy) {
    let project = Project::new().await;
    let proxy = Proxy::to(&project.url).await.unwrap();
    let url = proxy.url_for(&project.url);
    project.configure(format!(
        "log = '${{URL}}'\n[resources]\nmq = '{url}?sslmode=disable'"
    ));
    (project, proxy)
}

#[tokio::test]
async fn an_unknown_outcome_has_its_own_code_and_an_id() {
    let (project, proxy) = behind_proxy().await;
    let held = proxy.hold("commit;;");
    let (outcome, ()) = tokio::join!(project.run("send mq/in", "a"), async {
        held.fired().await;
        proxy.refuse();
        proxy.reset();
        held.release();
    });
    outcome.failed(4, "either every line was sent or none was");
    assert!(
        outcome
            .stderr
            .split(' ')
            .any(|word| word.parse::<TransactionId>().is_ok())
    );
    proxy.heal();
    held.answered().await;
    assert_eq!(project.drain().await, "a\n");
}

#[tokio::test]
async fn an_interruption_sends_nothing() {
    let (project, proxy) = behind_proxy().await;
    project.write(
        "big.txt",
        format!("{}\n", "needle".repeat(10_000)).repeat(300),
    );
    // The built-in broker writes bodies in base64.
    let held = proxy.hold("bmVlZGxl");
    let mut send = project.spawn("send mq/in big.txt");
    held.fired().await;
    send.signal(Signal::SIGINT);
    assert_eq!(
        send.exit_code().await.unwrap(),
        Some(130),
        "{}",
        send.errors()
    );
    held.release();
    assert_eq!(project.drain().await, "");
}
