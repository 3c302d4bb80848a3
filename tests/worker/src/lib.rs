//! The Worker that the tests and benchmarks drive. A path is `/STORE/ACTION[/RULE/KEY]`.

mod bare_counter;

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use serde_json::json;
pub use tidegate::RateLimitObject;
use tidegate::{
    DurableObjectStore, Key, Limiter, MemoryStore, Quota, Rule, Rules, RulesBuilder, Terms,
    VercelKvStore,
    store::{Ask, BoxFuture, Call, Item, Op, Readings, Store, StoreError, conformance},
};
use worker::{Context, Delay, Env, Request, Response, event, js_sys};

type Failure = Box<dyn std::error::Error>;

static STORE_CALLS: AtomicU64 = AtomicU64::new(0);
thread_local!(static LIMITERS: RefCell<HashMap<String, Limiter>> = RefCell::default());

struct Counted(Arc<dyn Store>);

impl Store for Counted {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        STORE_CALLS.fetch_add(1, Relaxed);
        self.0.run(call)
    }
}

fn store(name: &str, env: &Env) -> Result<Arc<dyn Store>, Failure> {
    Ok(match name {
        "memory" => Arc::new(MemoryStore::new()),
        "vercel-kv" => {
            Arc::new(VercelKvStore::from_vars(|name| Some(env.var(name).ok()?.to_string()))?)
        }
        _ => Arc::new(DurableObjectStore::new(env, "LIMITS")?.split("split", 4)?),
    })
}

fn rules() -> RulesBuilder {
    Rules::builder()
        .rule("fifty", Rule::sliding_log(50, "1h"))
        .rule("split", Rule::sliding_log(50, "1h"))
        .rule("brief", Rule::new(2, "5s"))
        .rule("lasting", Rule::new(2, "25s"))
        .rule("paced", Rule::gcra(10, "1s"))
        .rule("capped", Rule::in_flight(3).lease("1h"))
        .rule("renewed", Rule::in_flight(1).lease("4s"))
        .rule("plenty", Rule::new(1_000_000, "1h"))
}

fn limiter(name: &str, env: &Env) -> Result<Limiter, Failure> {
    if let Some(limiter) = LIMITERS.with_borrow(|limiters| limiters.get(name).cloned()) {
        return Ok(limiter);
    }
    // The long deadline is for a slow disk under hundreds of calls at once.
    let builder = Limiter::builder(rules().build()?).deadline(Duration::from_secs(20));
    let limiter =
        if name == "memory" { builder } else { builder.store(Counted(store(name, env)?)) }.build();
    LIMITERS.with_borrow_mut(|limiters| limiters.insert(name.to_owned(), limiter.clone()));
    Ok(limiter)
}

async fn serve(path: &str, env: &Env) -> Result<serde_json::Value, Failure> {
    let words: Vec<&str> = path.split('/').skip(1).collect();
    Ok(match words[..] {
        ["store-calls"] => json!(STORE_CALLS.load(Relaxed)),
        ["storage-calls"] => {
            let counts = js_sys::Reflect::get(&js_sys::global(), &"storageCalls".into());
            let counts = counts
                .and_then(|counts| js_sys::JSON::stringify(&counts))
                .map_err(worker::Error::from)?;
            serde_json::from_str(&String::from(counts))?
        }
        ["bare", key] => json!(bare_counter::count(env, key).await?),
        ["probes", count] => {
            let store = store("durable", env)?;
            let probe = async |_| {
                let answer = store.run(&Call::probe(0, None, Duration::from_secs(3))).await;
                let told = |error: StoreError| match error.may_have_run() {
                    true => format!("{:?}", error.kind()),
                    false => format!("{:?}, not run", error.kind()),
                };
                answer.map_or_else(told, |_| "Answered".into())
            };
            json!(BTreeSet::from_iter(join_all((0..count.parse::<u32>()?).map(probe)).await))
        }
        [name, "conformance"] => {
            conformance::run(&*store(name, env)?).await.map(|()| json!("passed"))?
        }
        [name, "check", rule, key] => {
            let decision = limiter(name, env)?.check(rule, key).await?;
            if decision.is_degraded() {
                return Err("the store failed".into());
            } else {
                json!(decision)
            }
        }
        [name, "wait", rule, key] => json!(limiter(name, env)?.wait(rule, key).await?),
        [name, "peek", rule, key] => json!(limiter(name, env)?.peek(rule, key).await?),
        [name, "hold", rule, key, seconds] => {
            match limiter(name, env)?.query(rule, key).hold().await {
                Ok(_permit) => {
                    Delay::from(Duration::from_secs(seconds.parse()?)).await;
                    json!({ "allowed": true })
                }
                Err(refusal) => json!(refusal.decision()),
            }
        }
        [name, "override", rule, key, limit] => {
            let terms = Terms::new().limit(limit.parse()?).window("2h");
            let rules = rules().adjust(rule, |rule| rule.override_key(key, terms)).build()?;
            json!(limiter(name, env)?.reload(rules)?.changed)
        }
        [name, "reset", rule, key] => json!(limiter(name, env)?.reset(rule, key).await?),
        ["durable", "credit", rule, key, amount] => {
            let ask = Ask::new(Quota::sliding_log(50, "1h")?, amount.parse()?);
            let item = Item { rule: rule.into(), key: Key::new(key).digest(), ask };
            let call = Call::new(Op::Credit, [item], None, Duration::from_secs(20));
            json!(store("durable", env)?.run(&call).await?[0].ok)
        }
        [name, "refund", rule, key] => {
            let receipt = limiter(name, env)?.query(rule, key).reserve().await?;
            receipt.refund().await.map(|()| json!("refunded"))?
        }
        _ => return Err("no such path".into()),
    })
}

#[event(fetch)]
async fn fetch(request: Request, env: Env, _: Context) -> worker::Result<Response> {
    match serve(&request.path(), &env).await {
        Ok(reply) => Response::ok(reply.to_string()),
        Err(failure) => Response::error(failure.to_string(), 500),
    }
}
