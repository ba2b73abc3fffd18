//! A contender is a process of its own, so that its CPU and memory can be read, and so that a JVM
//! stays warm between runs.
//!
//! It reads one [`Job`] a line. When the job is over it writes `done`, followed by the
//! microseconds that each transaction took, if it knows them.

use std::process::Stdio;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::job::Job;
use crate::peers::{bare, pgmq};
use crate::{Result, worker};

/// Linux counts CPU time in hundredths of a second.
const TICK: Duration = Duration::from_millis(10);
const JOB_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Contender {
    process: Child,
    jobs: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
    /// A JVM has a folder for its journal.
    folder: Option<TempDir>,
    pub uses_pgmq: bool,
}

/// What a job cost its contender.
pub struct Effort {
    pub elapsed: Duration,
    pub cpu: Duration,
    pub resident_bytes: u64,
    pub latencies: Vec<f64>,
}

impl Contender {
    /// `style` is one that [`serve`] knows.
    pub fn in_rust(style: &str, log: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        Ok(Self {
            uses_pgmq: style.starts_with("pgmq"),
            ..Self::spawn(command.args(["--worker", style, log]), None)?
        })
    }

    /// `options` are `files`, `jdbc` or `journal`, and any of `cmr` and `async`, joined by `+`.
    pub fn narayana(options: &str, log: &str) -> Result<Self> {
        let jars =
            std::env::var("HANDFAST_NARAYANA_LIB").map_err(|_| "run this through ./dev bench")?;
        let folder = tempfile::tempdir()?;
        std::fs::write(
            folder.path().join("Narayana.java"),
            include_str!("peers/Narayana.java"),
        )?;
        let mut java = Command::new("java");
        let class_path = format!(".:{jars}/*");
        let compiled = std::process::Command::new("javac")
            .current_dir(folder.path())
            .args([
                "-Xlint:all,-path,-classfile",
                "-Werror",
                "-proc:none",
                "-cp",
                &class_path,
                "Narayana.java",
            ])
            .status()?;
        if !compiled.success() {
            return Err("the peer does not compile".into());
        }
        java.current_dir(folder.path()).args([
            "-Xmx1g",
            "-XX:+UseParallelGC",
            "-Dslf4j.internal.verbosity=ERROR",
        ]);
        java.args([
            "-cp",
            &class_path,
            "Narayana",
            options,
            "store",
            &jdbc_url(log)?,
        ]);
        Self::spawn(&mut java, Some(folder))
    }

    fn spawn(command: &mut Command, folder: Option<TempDir>) -> Result<Self> {
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let jobs = process.stdin.take().ok_or("no standard input")?;
        let answers = BufReader::new(process.stdout.take().ok_or("no standard output")?).lines();
        Ok(Self {
            process,
            jobs,
            answers,
            folder,
            uses_pgmq: false,
        })
    }

    pub async fn perform(&mut self, job: &Job) -> Result<Effort> {
        let mut job = job.clone();
        if self.folder.is_some() {
            job.setup.database = jdbc_url(&job.setup.database)?;
        }
        let (cpu_before, began_at) = (self.cpu()?, Instant::now());
        self.jobs.write_all(format!("{job}\n").as_bytes()).await?;
        let answer = tokio::time::timeout(JOB_TIMEOUT, self.answers.next_line()).await??;
        let answer = answer.ok_or("the contender died")?;
        let latencies = answer
            .strip_prefix("done")
            .ok_or_else(|| format!("the contender said {answer:?}"))?;
        Ok(Effort {
            elapsed: began_at.elapsed(),
            cpu: self.cpu()? - cpu_before,
            resident_bytes: memory(self.process.id().ok_or("the contender died")?, "VmRSS:")?,
            latencies: latencies
                .split_whitespace()
                .map(str::parse)
                .collect::<Result<_, _>>()?,
        })
    }

    fn cpu(&self) -> Result<Duration> {
        let stat = self.read_proc("stat")?;
        // After the name come the state and ten other fields, then user and system time.
        let times = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .skip(11)
            .take(2);
        Ok(TICK * times.map(str::parse::<u32>).sum::<Result<u32, _>>()?)
    }

    fn read_proc(&self, file: &str) -> Result<String> {
        let pid = self.process.id().ok_or("the contender died")?;
        Ok(std::fs::read_to_string(format!("/proc/{pid}/{file}"))?)
    }
}

/// Is the contender of this style, until standard input ends.
pub async fn serve(style: &str, log: &str) -> Result<()> {
    let mut jobs = BufReader::new(tokio::io::stdin()).lines();
    while let Some(job) = jobs.next_line().await? {
        let job: Job = job.parse()?;
        let latencies = match style {
            "pgmq read" | "pgmq pop" => pgmq::perform(&job, style == "pgmq pop").await?,
            "bare client" => bare::perform(&job).await?,
            _ => worker::perform(&job, style, log).await?,
        };
        let micros = latencies.iter().map(|it| format!(" {}", it.as_micros()));
        println!("done{}", micros.collect::<String>());
    }
    Ok(())
}

/// One of a process's sizes, in bytes.
pub fn memory(pid: u32, field: &str) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let size = status.lines().find_map(|line| line.strip_prefix(field));
    let size = size.ok_or("the process has ended")?.trim_end_matches("kB");
    Ok(1024 * size.trim().parse::<u64>()?)
}

fn jdbc_url(url: &str) -> Result<String> {
    let (login, place) = url
        .trim_start_matches("postgres://")
        .split_once('@')
        .ok_or("no login in the URL")?;
    let (user, password) = login.split_once(':').ok_or("no password in the URL")?;
    Ok(format!(
        "jdbc:postgresql://{place}?user={user}&password={password}"
    ))
}
