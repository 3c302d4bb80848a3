//! Upstash's REST protocol in front of a real Redis. A test checks it with Upstash's own client.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{ConnectInfo, State},
    http::{HeaderMap, StatusCode, Uri},
    routing::post,
    serve::ListenerExt,
};
use base64::{Engine, engine::general_purpose::STANDARD};
use redis::aio::MultiplexedConnection;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::Redis;

/// The token that may write.
pub const TOKEN: &str = "front-secret-token";
/// The token that may not.
pub const READ_ONLY_TOKEN: &str = "front-read-only-token";

const KEY_LOCKING: &str = "#!lua flags=allow-key-locking";
/// Stands in for that line, which Redis rejects. It refuses keys that the run did not declare, and
/// hides the libraries that Upstash does not document.
const PRELUDE: &str = "local struct, bit, cjson, cmsgpack
    local declared = {}
    for _, key in ipairs(KEYS) do declared[key] = true end
    local function only_declared(call)
      return function(name, ...)
        local command = name:upper()
        for _, word in ipairs({ ... }) do
          if not declared[word] then error('Dynamic keys are not allowed in Lua scripts') end
          if command ~= 'MGET' and command ~= 'DEL' then break end
        end
        return call(name, ...)
      end
    end
    local redis = { call = only_declared(redis.call), pcall = only_declared(redis.pcall) }";

/// The front and its Redis.
#[derive(Debug)]
pub struct RestFront {
    /// Where the front listens.
    pub url: String,
    /// The port of that URL.
    pub port: u16,
    /// The server behind it.
    pub redis: Redis,
    state: Arc<Front>,
    runtime: Option<Runtime>,
}

#[derive(Debug, Default)]
struct Front {
    connection: tokio::sync::OnceCell<MultiplexedConnection>,
    redis_url: String,
    is_upstash: bool,
    /// From the SHA-1 of a script as sent, to that of the script as run.
    scripts: Mutex<HashMap<String, String>>,
    peers: Mutex<HashSet<SocketAddr>>,
    requests: AtomicU64,
    locked_whole_database: AtomicBool,
    is_exhausted: AtomicBool,
}

impl RestFront {
    /// Starts a front that takes Upstash's first line of a script, as Upstash does.
    pub fn start() -> Self {
        Self::launch(Redis::start(), true)
    }

    /// Starts a front that passes scripts to `redis` unchanged, as Upstash's emulator does.
    pub fn emulator(redis: Redis) -> Self {
        Self::launch(redis, false)
    }

    /// The front runs on a thread of its own.
    fn launch(redis: Redis, is_upstash: bool) -> Self {
        let state = Arc::new(Front { redis_url: redis.url(), is_upstash, ..Front::default() });
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let app = Router::new()
            .route("/", post(serve))
            .route("/pipeline", post(serve))
            .with_state(state.clone());
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
            axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
        });
        Self { url: format!("http://127.0.0.1:{port}"), port, redis, state, runtime: Some(runtime) }
    }

    /// HTTP requests so far.
    pub fn requests(&self) -> u64 {
        self.state.requests.load(Relaxed)
    }

    /// Connections so far.
    pub fn connections(&self) -> usize {
        self.state.peers.lock().unwrap().len()
    }

    /// Commands so far as Upstash bills them: each script run, and each command inside one.
    pub fn billed_commands(&self) -> u64 {
        let commands = self.redis.commands();
        let is_billed = |name: &&str| *name != "info" && !name.starts_with("client");
        self.redis.calls_of(&Vec::from_iter(commands.iter().map(String::as_str).filter(is_billed)))
    }

    /// Whether any script lacked the line that makes Upstash lock only its keys.
    pub fn locked_whole_database(&self) -> bool {
        self.state.locked_whole_database.load(Relaxed)
    }

    /// Answers from now on as Upstash does at the end of a monthly plan.
    pub fn exhaust_plan(&self) {
        self.state.is_exhausted.store(true, Relaxed);
    }
}

impl Drop for RestFront {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

async fn serve(
    State(front): State<Arc<Front>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, Json<Value>) {
    front.requests.fetch_add(1, Relaxed);
    front.peers.lock().unwrap().insert(peer);
    let header =
        |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let refuse = |status, error: &str| (status, Json(json!({ "error": error })));
    let may_write = match header("authorization").strip_prefix("Bearer ") {
        Some(TOKEN) => true,
        Some(READ_ONLY_TOKEN) => false,
        _ => return refuse(StatusCode::UNAUTHORIZED, "WRONGPASS invalid or missing auth token"),
    };
    let Ok(Value::Array(body)) = serde_json::from_slice(&body) else {
        return refuse(StatusCode::BAD_REQUEST, "ERR failed to parse command");
    };
    let in_base64 = header("upstash-encoding") == "base64";
    if uri.path() == "/pipeline" {
        let commands = body.iter().map(|command| command.as_array().map_or(&[][..], Vec::as_slice));
        return (StatusCode::OK, Json(front.run(commands, may_write, in_base64).await.into()));
    }
    let reply = front.run([&body[..]].into_iter(), may_write, in_base64).await.remove(0);
    (
        if reply.get("error").is_some() { StatusCode::BAD_REQUEST } else { StatusCode::OK },
        Json(reply),
    )
}

impl Front {
    async fn run(
        &self,
        commands: impl Iterator<Item = &[Value]>,
        may_write: bool,
        in_base64: bool,
    ) -> Vec<Value> {
        let mut pipeline = redis::pipe();
        let refusals: Vec<Option<String>> = commands
            .map(|command| {
                self.translate(command, may_write)
                    .map(|command| pipeline.add_command(command))
                    .err()
            })
            .collect();
        let mut replies = Vec::new().into_iter();
        if !pipeline.is_empty() {
            let connect = async || {
                let settings = redis::io::tcp::TcpSettings::default().set_nodelay(true);
                let info = self
                    .redis_url
                    .parse::<redis::ConnectionInfo>()
                    .unwrap()
                    .set_tcp_settings(settings);
                let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
                redis::Client::open(info)
                    .unwrap()
                    .get_multiplexed_async_connection_with_config(&config)
                    .await
                    .unwrap()
            };
            let mut connection = self.connection.get_or_init(connect).await.clone();
            replies = connection
                .send_packed_commands(&pipeline, 0, pipeline.len())
                .await
                .unwrap()
                .into_iter();
        }
        let answer = |refusal: Option<String>| match refusal
            .map_or_else(|| Ok(replies.next().unwrap()), Err)
        {
            Ok(redis::Value::ServerError(error)) => {
                json!({ "error": format!("{} {}", error.code(), error.details().unwrap_or_default()) })
            }
            Ok(reply) => json!({ "result": to_json(reply, in_base64) }),
            Err(refusal) => json!({ "error": refusal }),
        };
        refusals.into_iter().map(answer).collect()
    }

    fn translate(&self, command: &[Value], may_write: bool) -> Result<redis::Cmd, String> {
        let mut words: Vec<String> = command
            .iter()
            .map(|word| word.as_str().map_or_else(|| word.to_string(), Into::into))
            .collect();
        let name = words.first().ok_or("ERR empty command")?.to_lowercase();
        if self.is_exhausted.load(Relaxed) {
            return Err("ERR max requests limit exceeded. Limit: 500000, Usage: 500000".into());
        } else if !may_write && !matches!(&*name, "get" | "mget") {
            return Err(format!("NOPERM this user has no permissions to run the '{name}' command"));
        }
        let sha = |script: &str| sha1_smol::Sha1::from(script).hexdigest();
        match (&*name, words.get_mut(1)) {
            ("eval", Some(script)) if self.is_upstash && script.starts_with(KEY_LOCKING) => {
                let runnable = script.replacen(KEY_LOCKING, PRELUDE, 1);
                self.scripts.lock().unwrap().insert(sha(script), sha(&runnable));
                *script = runnable;
            }
            ("eval", _) => self.locked_whole_database.store(true, Relaxed),
            ("evalsha", Some(sent)) => {
                if let Some(runnable) = self.scripts.lock().unwrap().get(sent) {
                    sent.clone_from(runnable);
                }
            }
            _ => {}
        }
        let mut command = redis::Cmd::new();
        command.arg(words);
        Ok(command)
    }
}

fn to_json(reply: redis::Value, in_base64: bool) -> Value {
    let text = |bytes: &[u8]| {
        if in_base64 { STANDARD.encode(bytes) } else { String::from_utf8_lossy(bytes).into() }
    };
    match reply {
        redis::Value::Okay => "OK".into(),
        redis::Value::Int(number) => number.into(),
        redis::Value::BulkString(bytes) => text(&bytes).into(),
        redis::Value::SimpleString(status) => text(status.as_bytes()).into(),
        redis::Value::Array(replies) => {
            replies.into_iter().map(|reply| to_json(reply, in_base64)).collect()
        }
        _ => Value::Null,
    }
}
