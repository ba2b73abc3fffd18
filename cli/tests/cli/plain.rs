//! The commands on RabbitMQ and NATS.

use handfast_chaos::Proxy;
use handfast_chaos::servers::{Nats, RabbitMq};
use sqlx::PgPool;

use crate::project::{Project, numbers};

/// Gives `test` a project whose `mq` is behind the proxy, and whose `db` holds the log.
async fn on_both(settings: &str, test: impl AsyncFn(Project, Proxy)) {
    let run = async |url: String| {
        let (project, proxy) = (Project::new().await, Proxy::to(&url).await.unwrap());
        let mq = proxy.url_for(&url);
        project.configure(format!(
            "log = '${{URL}}'\n[resources]\ndb = '${{URL}}'\nmq = '{mq}{settings}'\n"
        ));
        test(project, proxy).await;
    };
    tokio::join!(
        async { run(RabbitMq::shared().await.unwrap().url()).await },
        async { run(Nats::shared().await.unwrap().url()).await }
    );
}

#[tokio::test]
async fn lines_are_sent_relayed_dead_lettered_replayed_and_received() {
    on_both("", async |project, _proxy| {
        let run = async |arguments: &str| project.run(arguments, "").await.succeeded();
        let pool = PgPool::connect(&project.url).await.unwrap();
        let table = "create table t (n int constraint lucky check (n <> 13))";
        sqlx::raw_sql(table).execute(&pool).await.unwrap();
        let relay =
            "relay mq/in --db db --sql insert\tinto\tt\tvalues($1::int) --to mq/out --until-empty";

        project.send(numbers(300)).await;
        run(relay).await;
        let received = run("receive mq/out --until-empty").await;
        assert_eq!(received, numbers(300).replace("\n13\n", "\n"));
        assert!(run("dead list mq/in").await.contains("lucky"));

        let amend = sqlx::raw_sql("alter table t drop constraint lucky");
        amend.execute(&pool).await.unwrap();
        assert!(run("dead replay mq/in --all").await.contains("replayed: 1"));
        run(relay).await;
        assert_eq!(run("receive mq/out --until-empty").await, "13\n");
        let counts = sqlx::query_as("select count(*), count(distinct n) from t");
        assert_eq!(counts.fetch_one(&pool).await.ok(), Some((300_i64, 300_i64)));
    })
    .await;
}

#[tokio::test]
async fn status_shows_what_was_sent_in_an_outage_and_recover_forwards_it() {
    on_both("", async |project, proxy| {
        proxy.refuse();
        let sent = project.run("send mq/late", numbers(3)).await;
        sent.failed(0, "the messages are stored");
        let status = project.run("status", "").await;
        assert_eq!(status.code, Some(3), "{status:?}");
        assert!(
            status.stdout.contains("mq: 3 waiting, 0 unroutable"),
            "{status:?}"
        );

        proxy.heal();
        let run = async |arguments: &str| project.run(arguments, "").await.succeeded();
        run("recover").await;
        assert!(run("status").await.ends_with("healthy\n"));
        assert_eq!(run("receive mq/late --until-empty").await, numbers(3));
    })
    .await;
}

#[tokio::test]
async fn status_leads_to_an_unroutable_message() {
    on_both("", async |project, _proxy| {
        project
            .run("send mq/topic:unread", "news")
            .await
            .succeeded();
        let run = async |arguments: &str| project.run(arguments, "").await.succeeded();
        let status = run("status").await;
        assert!(status.contains("mq: 0 waiting, 1 unroutable"), "{status}");
        let (_, next) = status.trim().rsplit_once("handfast ").unwrap();
        assert!(run(next).await.contains("topic:unread has no subscription"));
        run("dead discard mq/handfast.mq.outbox --all --yes").await;
        assert!(run("status").await.ends_with("healthy\n"));
    })
    .await;
}

#[tokio::test]
async fn the_doctor_shows_both_windows_and_warns_of_a_short_history() {
    on_both("?history_seconds=60", async |project, _proxy| {
        project.run("send mq/checked", "x").await.succeeded();
        // It exits with a complaint, since the tests' Postgres runs without fsync.
        let report = project.run("doctor", "").await.stdout;
        for finding in [
            "remembered for 60 s",
            "history_seconds=86400",
            "a transaction on db, mq committed",
        ] {
            assert!(report.contains(finding), "{report}");
        }
        let windows = [
            "has no duplicate window",
            "duplicate window is at least 120s",
        ];
        assert!(windows.iter().any(|it| report.contains(it)), "{report}");
    })
    .await;
}

#[tokio::test]
async fn tls_works_with_a_trusted_certificate_and_with_no_other() {
    let (rabbitmq, nats) = tokio::try_join!(RabbitMq::shared(), Nats::start_with_tls()).unwrap();
    let servers = [
        (
            rabbitmq.tls_url(),
            rabbitmq.certificate(),
            nats.certificate(),
        ),
        (
            nats.url() + "?tls=true",
            nats.certificate(),
            rabbitmq.certificate(),
        ),
    ];
    for (url, own, other) in servers {
        let project = Project::new().await;
        project.configure(format!("log = '${{URL}}'\n[resources]\nmq = '{url}'\n"));
        project.write("lines", "secret");
        let run = async |arguments, roots| {
            let mut command = project.command(arguments);
            let output = command.env("SSL_CERT_FILE", roots).output().await.unwrap();
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
        };
        run("send mq/private lines", &own).await;
        let refusal = run("receive mq/private --until-empty", &other).await;
        assert!(
            refusal.contains("certificate") && !refusal.contains("secret"),
            "{refusal}"
        );
        assert_eq!(
            run("receive mq/private --until-empty", &own).await,
            "secret\n"
        );
    }
}
