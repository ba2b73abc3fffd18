//! `handfast chaos`, as its users run it.

use std::path::Path;
use std::process::{Command, Output};

use crate::{MACHINE, PROGRAM};

fn chaos(folder: &Path, arguments: &str) -> Output {
    let _turn = MACHINE.blocking_read();
    let mut command = Command::new(PROGRAM);
    command
        .current_dir(folder)
        .arg("chaos")
        .args(arguments.split(' '));
    command.output().unwrap()
}

#[test]
fn auto_acknowledge_shows_duplicates_and_keeps_the_evidence() {
    let folder = tempfile::tempdir().unwrap();
    let failure = (1..=6).find_map(|seed| {
        let arguments = format!(
            "--broker postgres --db log --seed {seed} --duration 0s --faults 12 --mode auto-ack"
        );
        let output = chaos(folder.path(), &arguments);
        let summary = String::from_utf8(output.stdout).unwrap();
        println!("{summary}{}", String::from_utf8_lossy(&output.stderr));
        (!output.status.success()).then_some((seed, arguments, output.status.code(), summary))
    });
    let (seed, arguments, code, summary) = failure.expect("no run failed");
    assert_eq!(code, Some(1));
    let count = |label| -> u64 {
        let line = summary
            .lines()
            .find_map(|line| line.trim().strip_prefix(label));
        line.unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    assert!(count("duplicated") > 0);
    assert_eq!(count("lost"), 0);
    assert!(summary.contains(&format!(
        "To repeat the schedule:\n  handfast chaos {arguments}\n"
    )));

    let evidence = folder
        .path()
        .join(format!("handfast-chaos/postgres-log-{seed}"));
    let read = |name| std::fs::read_to_string(evidence.join(name)).unwrap();
    for caption in [
        "Messages a second",
        "Faults",
        "Branches in doubt",
        "<circle",
    ] {
        assert!(read("timeline.svg").contains(caption), "{caption}");
    }
    assert!(read("report.txt").contains("2 effects"));
    assert!(read("history.json").contains("claims"));
    assert!(read("decisions.txt").contains("incarnations {"));
    assert!(read("data.json").contains("debits"));
    assert!(read("broker.log").contains("ready to accept connections"));
}

#[test]
fn mistakes_are_refused_before_anything_starts() {
    let folder = tempfile::tempdir().unwrap();
    for (arguments, cause) in [
        ("--broker activemq --db broker", "needs --broker postgres"),
        ("--broker kafka", "possible values"),
        ("--duration soon", "--duration"),
    ] {
        let output = chaos(folder.path(), arguments);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause));
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
