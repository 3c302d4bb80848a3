//! Redis alone, under Sentinel, and as a Cluster. `REDIS_SERVER` names the program.

use std::{
    ops::RangeInclusive,
    process::{Command, Stdio},
};

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::{Process, free_port, wait_until};

/// One server.
#[derive(Debug)]
pub struct Redis {
    /// The running server.
    pub process: Process,
    /// Where it listens.
    pub port: u16,
    command: Command,
    _directory: TempDir,
}

impl Redis {
    /// A server that saves nothing.
    pub fn start() -> Self {
        Self::with_config("")
    }

    /// A server with further lines of configuration.
    pub fn with_config(lines: &str) -> Self {
        Self::launch(&format!("save \"\"\nrepl-diskless-sync-delay 0\n{lines}"), &[])
    }

    /// A replica of `primary` that has its data.
    pub fn replica_of(primary: &Self) -> Self {
        let replica = Self::with_config(&format!("replicaof 127.0.0.1 {}", primary.port));
        wait_until("the replica is in step", || {
            replica.info("master_link_status").as_deref() == Some("up")
        });
        replica
    }

    /// A Sentinel that calls the server on `port` `main`, with further lines of configuration.
    pub fn sentinel(port: u16, lines: &str) -> Self {
        let monitor = format!(
            "sentinel monitor main 127.0.0.1 {port} 2\nsentinel down-after-milliseconds main 1000\n\
             sentinel failover-timeout main 3000\n{lines}"
        );
        Self::launch(&monitor, &["--sentinel"])
    }

    /// The one node of a Cluster, with every slot.
    pub fn cluster_of_one(lines: &str) -> Self {
        let node = Self::cluster_node(lines);
        node.add_slots(0..=16_383);
        wait_until("the Cluster is whole", || node.knows_whole_cluster(1));
        node
    }

    fn cluster_node(lines: &str) -> Self {
        Self::with_config(&format!(
            "cluster-enabled yes\ncluster-node-timeout 2000\ncluster-require-full-coverage no\n{lines}"
        ))
    }

    fn add_slots(&self, slots: RangeInclusive<u16>) {
        let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
        self.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")))
    }

    fn knows_whole_cluster(&self, nodes: usize) -> bool {
        let info: String = self.run("CLUSTER INFO");
        ["cluster_state:ok", "cluster_slots_ok:16384", &format!("cluster_known_nodes:{nodes}")]
            .iter()
            .all(|line| info.contains(line))
    }

    fn launch(lines: &str, arguments: &[&str]) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        let config = directory.path().join("redis.conf");
        std::fs::write(&config, format!("bind 127.0.0.1\nport {port}\n{lines}\n")).unwrap();
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.arg(config).args(arguments).current_dir(&directory).stdout(Stdio::null());
        Self {
            process: Process::listening(&mut command, port),
            port,
            command,
            _directory: directory,
        }
    }

    /// Starts the server again on the same port, killing it first if it runs.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Process::listening(&mut self.command, self.port);
    }

    /// Its URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Runs one command.
    ///
    /// # Errors
    ///
    /// The server's own, or that it cannot be reached.
    pub fn try_run<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        redis::Cmd::new().arg(words).query(&mut redis::Client::open(self.url())?.get_connection()?)
    }

    /// Runs one command that must succeed, whose words are separated by spaces.
    pub fn run<T: FromRedisValue>(&self, line: &str) -> T {
        self.try_run(&Vec::from_iter(line.split(' ')))
            .unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    /// A field of `INFO`.
    pub fn info(&self, field: &str) -> Option<String> {
        let info: String = self.run("INFO everything");
        info.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.to_owned()))
    }

    /// How often the server has run these commands, inside scripts too.
    pub fn calls_of(&self, commands: &[&str]) -> u64 {
        let calls = |command: &&str| {
            let line = self.info(&format!("cmdstat_{command}"))?;
            line.strip_prefix("calls=")?.split(',').next()?.parse::<u64>().ok()
        };
        commands.iter().filter_map(calls).sum()
    }

    /// The names of the commands that the server has run.
    pub fn commands(&self) -> Vec<String> {
        let info: String = self.run("INFO commandstats");
        let name = |line: &str| Some(line.strip_prefix("cmdstat_")?.split_once(':')?.0.to_owned());
        info.lines().filter_map(name).collect()
    }

    /// The processor time that the server has used, in seconds.
    pub fn cpu_seconds(&self) -> f64 {
        ["used_cpu_sys", "used_cpu_user"]
            .map(|field| self.info(field).unwrap().parse::<f64>().unwrap())
            .iter()
            .sum()
    }

    /// Every key.
    pub fn keys(&self) -> Vec<String> {
        self.run("KEYS *")
    }
}

/// Three primaries.
#[derive(Debug)]
pub struct RedisCluster {
    /// The servers, each with a third of the slots, and after them any replicas.
    pub nodes: Vec<Redis>,
}

impl RedisCluster {
    /// A Cluster that serves every slot.
    pub fn start() -> Self {
        let mut cluster = Self { nodes: Vec::new() };
        for slots in [0..=5_460, 5_461..=10_922, 10_923..=16_383] {
            cluster.join().add_slots(slots);
        }
        cluster.wait_until_whole();
        cluster
    }

    fn join(&mut self) -> &Redis {
        let node = Redis::cluster_node("");
        if let Some(first) = self.nodes.first() {
            node.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {}", first.port));
        }
        self.nodes.push(node);
        self.nodes.last().unwrap()
    }

    fn wait_until_whole(&self) {
        wait_until("the Cluster is whole", || {
            self.nodes.iter().all(|node| node.knows_whole_cluster(self.nodes.len()))
        });
    }

    /// Adds a replica of the node at `primary`.
    pub fn add_replica(&mut self, primary: usize) {
        let id: String = self.nodes[primary].run("CLUSTER MYID");
        self.join();
        self.wait_until_whole();
        let replica = self.nodes.last().unwrap();
        replica.run::<()>(&format!("CLUSTER REPLICATE {id}"));
        wait_until("the replica is known", || {
            replica.info("master_link_status").as_deref() == Some("up")
                && self
                    .nodes
                    .iter()
                    .all(|node| node.run::<String>("CLUSTER NODES").contains("slave"))
        });
    }

    /// Its URL, naming every node.
    pub fn url(&self) -> String {
        format!("redis+cluster://{}", addresses(&self.nodes))
    }
}

/// A primary named `main`, its replica, and three Sentinels.
#[derive(Debug)]
pub struct RedisSentinel {
    /// The first primary.
    pub primary: Redis,
    /// The one that takes over.
    pub replica: Redis,
    /// Any two of them can start a failover.
    pub sentinels: [Redis; 3],
}

impl RedisSentinel {
    /// A group that is ready to fail over.
    pub fn start() -> Self {
        Self::with_config("")
    }

    /// The same, with further lines of configuration for the first primary.
    pub fn with_config(lines: &str) -> Self {
        let primary = Redis::with_config(lines);
        let replica = Redis::replica_of(&primary);
        let sentinels = [(); 3].map(|()| Redis::sentinel(primary.port, ""));
        wait_until("the Sentinels know the replica and each other", || {
            sentinels.iter().all(|sentinel| {
                let replicas: Vec<Vec<String>> = sentinel.run("SENTINEL REPLICAS main");
                let others: Vec<Vec<String>> = sentinel.run("SENTINEL SENTINELS main");
                replicas.iter().flatten().any(|word| word == "ok") && others.len() == 2
            })
        });
        Self { primary, replica, sentinels }
    }

    /// Its URL, naming every Sentinel.
    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/main", addresses(&self.sentinels))
    }

    /// How many Sentinels have switched to the replica.
    pub fn sentinels_switched(&self) -> usize {
        let port = self.replica.port.to_string();
        let primary = |sentinel: &Redis| sentinel.run::<Vec<String>>("SENTINEL MASTER main");
        self.sentinels.iter().filter(|sentinel| primary(sentinel).contains(&port)).count()
    }
}

fn addresses(servers: &[Redis]) -> String {
    Vec::from_iter(servers.iter().map(|server| format!("127.0.0.1:{}", server.port))).join(",")
}
