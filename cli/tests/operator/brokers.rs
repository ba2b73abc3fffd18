//! The commands on the other kinds of resource.

use handfast_chaos::servers::{ActiveMq, MySql};

use crate::dead::exercise;
use crate::project::numbers;
use crate::scene::*;

#[tokio::test]
async fn on_mysql_looking_creates_nothing_and_a_forced_commit_puts_rows_first() {
    let mut scene = Scene::new().await;
    scene.db = MySql::shared()
        .await
        .unwrap()
        .fresh_database()
        .await
        .unwrap();
    scene.point(&scene.log, Some(&scene.db));
    let pool = sqlx::MySqlPool::connect(&scene.db).await.unwrap();
    scene.ok("migrate").await;
    scene.ok("status").await;
    assert!(
        sqlx::query("show tables")
            .fetch_all(&pool)
            .await
            .unwrap()
            .is_empty()
    );

    let tables = "create table t (body text); create table notes (n int) engine = MyISAM";
    sqlx::raw_sql(tables).execute(&pool).await.unwrap();
    let report = scene.run("doctor", "").await.stdout;
    assert!(
        report.contains("ALTER TABLE `notes` ENGINE = InnoDB;"),
        "{report}"
    );
    assert!(
        report.contains("a transaction on db, mq committed"),
        "{report}"
    );

    let id = scene.crash_at(UNDECIDED).await;
    scene
        .ok(&format!("resolve {id} --commit --force --yes"))
        .await;
    assert_eq!(
        sqlx::query("select * from t")
            .fetch_all(&pool)
            .await
            .unwrap()
            .len(),
        1
    );
    let content = "select branches -> 0 ->> 'content' from handfast.decisions order by decided_at desc limit 1";
    assert_eq!(text(&scene.log, content).await, "rows");
    scene.ok("status").await;
}

#[tokio::test]
async fn on_activemq_branches_are_seen_and_resolved_and_dead_letters_handled() {
    for url in ActiveMq::shared_urls().await.unwrap() {
        let mut scene = Scene::new().await;
        scene.mq = url;
        scene.point(&scene.log, Some(&scene.db));
        let report = scene.run("doctor", "").await.stdout;
        assert!(report.contains("delivery limit"), "{report}");
        assert!(
            report.contains("a transaction on db, mq committed"),
            "{report}"
        );

        let id = scene.crash_at(DECIDED).await;
        assert_eq!(scene.only_case().await["branches"][1]["state"], "prepared");
        scene.ok(&format!("resolve {id} --commit --yes")).await;
        assert_eq!(scene.ok("receive mq/out --until-empty").await, "a\n");
        scene.ok("status").await;
        exercise(&scene, "orders").await;
    }
}

#[tokio::test]
async fn picking_letters_does_not_wear_out_the_others() {
    for url in ActiveMq::shared_urls().await.unwrap() {
        let mut scene = Scene::new().await;
        scene.mq = url;
        scene.point(&scene.log, None);
        // More than Artemis's default limit of ten deliveries.
        scene
            .run("send mq/worn.dead", numbers(12))
            .await
            .succeeded();
        let letters = scene.json("dead list mq/worn").await;
        for letter in letters.as_array().unwrap()[1..].iter().rev() {
            let id = letter["id"].as_str().unwrap();
            scene
                .fails("dead replay mq/worn --all", 1, "name a destination")
                .await;
            scene.ok(&format!("dead discard mq/worn {id} --yes")).await;
        }
        assert_eq!(scene.ok("receive mq/worn.dead --until-empty").await, "0\n");
    }
}
