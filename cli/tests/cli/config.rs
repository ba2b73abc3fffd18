use handfast_chaos::servers::Postgres;
use handfast_chaos::servers::process::Port;
use handfast_participants::{Broker, Postgres as Database};

use crate::project::Project;

#[tokio::test]
async fn a_file_saved_on_windows_works_and_names_the_schema_and_service() {
    let project = Project::new().await;
    project.write(
        "other.toml",
        "\u{feff}Log = \"${URL}\"\r\n\r\n# ${UNSET}\r\nschema = \"shop\"\r\nservice = \"till\"\r\n\
         [Resources]\r\nmq = \"${URL}\"\r\n",
    );
    project
        .run("--config other.toml send mq/in", "a")
        .await
        .succeeded();
    project
        .run("send mq/in --config other.toml", "b")
        .await
        .succeeded();

    let database = Database::open("mq", &project.url).unwrap();
    let queues = Broker::from(&database.with_schema("shop").unwrap());
    let messages = queues.browse("in", 10).await.unwrap();
    assert_eq!(messages.len(), 2);
    assert_eq!(messages[0].envelope.pub_id.as_deref(), Some("till"));
    assert_eq!(project.drain().await, "");
}

#[tokio::test]
async fn a_mistake_names_its_line_and_key_and_never_the_password() {
    let project = Project::new().await;
    let url = "postgres://u:hunter2@127.0.0.1";
    let head = "log = '${URL}'\n[resources]\n";
    for (text, complaint) in [
        (format!("log = {url}"), "line 1, key `log`"),
        (format!("\nlog = \"{url}"), "line 2, key `log`"),
        (format!("log = '{url}:port/x'"), "line 1, key `log`"),
        (
            format!("log = ['{url}']"),
            "line 1, key `log`: expected a string",
        ),
        (format!("lug = '{url}'"), "line 1, key `lug`: unknown key"),
        (format!("resources = '{url}'"), "line 1, key `resources`"),
        (format!("{url}?a=b"), "line 1"),
        (format!("[resources]\nlog = '{url}'"), "`log` is missing"),
        (format!("{head}mq = 'x{url}'"), "line 3, key `mq`"),
        (
            format!("{head}mq = '{url}'\nmq = '{url}'"),
            "line 4, key `mq`",
        ),
        (
            format!("{head}mq = '{url}/${{UNSET}}'"),
            "line 3, key `mq`: the environment variable UNSET",
        ),
        (
            format!("{head}mq = 'postgres://u:${{hunter2@h'"),
            "line 3, key `mq`",
        ),
    ] {
        project.configure(&text);
        let outcome = project.run("recover", "").await;
        outcome.failed(2, complaint);
        assert!(!outcome.stderr.contains("hunter2"), "{outcome:?}");
    }
}

#[tokio::test]
async fn wrong_arguments_say_what_is_expected() {
    let project = Project::new().await;
    for (arguments, complaint) in [
        ("--config none.toml recover", "cannot read none.toml"),
        ("send in", "RESOURCE/QUEUE"),
        (
            "send postgres://u:hunter2@h/d",
            "URLs go in the configuration file",
        ),
        ("send qm/in", "[resources] has: mq"),
        ("receive mq/a*", "a*"),
    ] {
        let outcome = project.run(arguments, "").await;
        outcome.failed(2, complaint);
        assert!(!outcome.stderr.contains("hunter2"), "{outcome:?}");
    }
}

#[tokio::test]
async fn a_wrong_password_and_a_dead_server_have_different_codes() {
    let project = Project::new().await;
    let (live, dead) = (Postgres::shared().await.unwrap(), Port::reserve().unwrap());
    for (port, code) in [(live.port(), 2), (dead.number(), 3)] {
        project.configure(format!(
            "log = 'postgres://postgres:hunter2@127.0.0.1:{port}'"
        ));
        let outcome = project.run("recover", "").await;
        outcome.failed(code, "decision log");
        assert!(!outcome.stderr.contains("hunter2"), "{outcome:?}");
    }
}
