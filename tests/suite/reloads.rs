//! Changing rules while running: what a reload applies, reports and refuses.

mod usage;
mod waiters;

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, middleware::map_request, routing::get};
use tidegate::{
    Algorithm, ConfigError, HeaderStyle, KeyBy, Limiter, Quota, RateLimitLayer, Rule, Rules,
};
use tokio::time::sleep;

use crate::support::{
    Log, Site, api, behind, from, reload, request, send, spendable_at_once, statuses,
};

on_each_store!(layers_follow_the_routes_settings_and_closures_of_a_reload);

async fn layers_follow_the_routes_settings_and_closures_of_a_reload(site: Site) {
    let limiter =
        site.limiter(api(Rule::new(9, "1m").route("/a")).rule("own", Rule::new(9, "1m").manual()));
    let app = Router::new().route("/own", get("ok").route_layer(limiter.layer("own").unwrap()));
    let app = app.fallback("ok").layer(RateLimitLayer::new(limiter.clone()));
    assert_eq!(send(&app, request("/b")).await.header("x-ratelimit-limit"), "");

    let rules = Rules::builder()
        .rule("own", Rule::new(4, "1m").manual())
        .rule("api", Rule::new(3, "1m").route("/b").cost_with(|_| 2))
        .trusted_proxies(["10.0.0.0/8"])
        .headers([HeaderStyle::IetfDraft6]);
    reload(&limiter, rules);
    assert_eq!(send(&app, request("/own")).await.header("ratelimit-limit"), "4");
    let via = |client| from("10.0.0.1").uri("/b").header("x-forwarded-for", client);
    assert_eq!(statuses(&app, ["1.1.1.1", "2.2.2.2", "1.1.1.1"].map(via)).await, [200, 200, 429]);
}

#[tokio::test]
async fn a_reload_changes_a_tables_bounds() {
    let bounded =
        |keys| api(Rule::new(1, "1m").max_keys(keys).when_full(tidegate::WhenFull::Refuse));
    let limiter = Site::default().limiter(bounded(1));
    assert!(limiter.limit("api", 1).await.is_ok() && limiter.limit("api", 2).await.is_err());
    reload(&limiter, bounded(2));
    assert!(limiter.limit("api", 2).await.is_ok() && limiter.check("api", 3).await.is_err());
}

#[tokio::test]
async fn a_request_keeps_the_rules_that_it_began_with() {
    let rules =
        |limit| api(Rule::new(limit, "1m")).rule("inner", Rule::new(limit - 1, "1m").manual());
    let limiter = Site::default().limiter(rules(5));
    let midway = {
        let limiter = limiter.clone();
        move |request: axum::extract::Request| {
            reload(&limiter, rules(9));
            std::future::ready(request)
        }
    };
    let inner = get("ok").layer::<_, std::convert::Infallible>(limiter.layer("inner").unwrap());
    let app = Router::new().route("/", inner).layer(map_request(midway));
    let app = app.layer(RateLimitLayer::new(limiter));
    for limit in ["4", "8"] {
        assert_eq!(send(&app, request("/")).await.header("x-ratelimit-limit"), limit);
    }
}

#[tokio::test]
async fn a_reload_that_drops_a_named_rule_changes_nothing() {
    let (log, others) = (Log::capture(), || Rules::builder().rule("other", Rule::new(9, "1m")));
    let limiter =
        Site::default().limiter(api(Rule::new(1, "1m")).rule("other", Rule::new(2, "1m")));
    let status = || {
        Router::new()
            .route("/", RateLimitLayer::new(limiter.clone()).status_route(["api"]).unwrap())
    };
    let users: [&dyn Fn() -> Router; 2] = [&|| behind(limiter.layer("api").unwrap()), &status];
    for user in users {
        let _app = user();
        assert_eq!(limiter.reload(others().build().unwrap()).unwrap_err().rule(), Some("api"));
        assert_eq!(limiter.quota("other").unwrap(), Quota::new(2, "1m").ok());
    }
    assert_eq!(log.count("a reload failed"), 2);

    let app = status();
    reload(&limiter, api(Rule::new(1, "1m").shadow()));
    assert_eq!(send(&app, request("/?rule=api")).await.status, 404);
    drop(app);
    assert_eq!(reload(&limiter, others()).removed, ["api"]);
}

#[tokio::test]
async fn a_reload_says_what_changed() {
    let (log, limiter) = (Log::capture(), Limiter::new(Rules::default()));
    assert_eq!(send(&behind(RateLimitLayer::new(limiter.clone())), request("/")).await.status, 200);
    let with_closures = || Rule::new(1, "1m").cost_with(|_| 1).key(KeyBy::with(|_| Some(1)));
    let first = || api(with_closures()).rule("b", Rule::new(1, "1m")).rule("c", Rule::new(1, "1m"));
    assert_eq!(reload(&limiter, first()).added, ["api", "b", "c"]);
    assert!(reload(&limiter, first()).is_empty());

    let second =
        api(with_closures()).rule("c", Rule::new(1, "1m").shadow()).rule("d", Rule::new(1, "1m"));
    let said = reload(&limiter, second.headers([])).to_string();
    assert_eq!(said, r#"added ["d"]; removed ["b"]; changed ["c"]; changed [http]"#);
    assert_eq!(log.count("the rules were reloaded"), 2);
}

#[tokio::test(start_paused = true)]
async fn a_load_that_fails_keeps_the_rules_and_is_logged_once() {
    let (log, limiter) = (Log::capture(), Limiter::new(api(Rule::new(1, "1m")).build().unwrap()));
    let (file, loads) = (Arc::new(Mutex::new("")), Arc::new(AtomicU32::new(0)));
    let load = {
        let (file, loads) = (file.clone(), loads.clone());
        move || {
            let text = *file.lock().unwrap();
            loads.fetch_add(1, Relaxed);
            async move {
                match text {
                    "hang" => std::future::pending().await,
                    "panic" => std::panic::resume_unwind(Box::new(())),
                    text => Rules::from_toml(text),
                }
            }
        }
    };
    limiter.reload_every("5s", load).unwrap();
    let two = "[rules.api]\nlimit = 2\nwindow = '1m'";
    let three = "[rules.api]\nlimit = 3\nwindow = '1m'";
    for (text, limit, errors) in
        [("", 1, 1), (two, 2, 1), ("", 2, 2), ("panic", 2, 3), ("hang", 2, 4), (three, 3, 4)]
    {
        *file.lock().unwrap() = text;
        sleep(Duration::from_secs(101)).await;
        let in_force = limiter.quota("api").unwrap().unwrap().limit();
        assert_eq!((in_force, log.count("a reload failed")), (limit, errors), "{text:?}");
    }
    assert_eq!(log.count("the rules were reloaded"), 2);

    drop(limiter);
    loads.store(0, Relaxed);
    sleep(Duration::from_secs(60)).await;
    assert_eq!(loads.load(Relaxed), 0);
}

#[tokio::test]
async fn a_manual_clock_drives_the_reloads() {
    let site = Site::default();
    let limiter = site.limiter(api(Rule::new(1, "1m")));
    limiter.reload_every("1h", async || api(Rule::new(2, "1m")).build()).unwrap();
    for (second, limit) in [(3_599.0, 1), (3_600.0, 2)] {
        site.at(second);
        tokio::task::yield_now().await;
        assert_eq!(limiter.quota("api").unwrap().unwrap().limit(), limit);
    }
}

#[test]
fn reloading_in_the_background_needs_a_runtime_and_an_interval() {
    let limiter = Limiter::new(Rules::default());
    for (interval, cause) in [("5s", "Tokio runtime"), ("0s", "1 ms"), ("soon", "not a duration")] {
        let started =
            limiter.reload_every(interval, async || Ok::<_, ConfigError>(Rules::default()));
        assert!(started.unwrap_err().to_string().contains(cause), "{interval}");
    }
}

/// Each version gives two rules the same limit, and has one header style for an even limit and another
/// for an odd one. A request that mixed two versions would see them disagree.
#[test]
fn requests_on_eight_threads_see_whole_versions_and_stay_within_the_loosest() {
    let version = |turn: u32| {
        let (limit, algorithm) = (2_000 + turn % 50, Algorithm::ALL[turn as usize % 5]);
        let style = [HeaderStyle::XRateLimit, HeaderStyle::IetfDraft6][limit as usize % 2];
        let counted = || spendable_at_once(algorithm, limit, ["1h", "2h"][turn as usize / 5 % 2]);
        let rules = api(counted()).rule("guarded", counted().manual()).headers([style]);
        (0..turn % 3).fold(rules, |rules, extra| {
            rules.rule(format!("x{extra}"), Rule::new(0, "1m").manual())
        })
    };
    let limiter = Site::default().limiter(version(0));
    let handler = async |layers: tidegate::Decision, guard: tidegate::Guard| {
        let guards = guard.check_key("guarded", fastrand::u64(..), 0).await.unwrap();
        assert_eq!(layers.limit(), guards.limit());
    };
    let app = Router::new().route("/", get(handler)).layer(RateLimitLayer::new(limiter.clone()));
    let sender = || {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let passed = (0..400).filter(|_| {
            let reply = runtime.block_on(send(&app, request("/")));
            let limits = ["x-ratelimit-limit", "ratelimit-limit"]
                .map(|name| reply.header(name).parse::<u32>());
            let is_whole = matches!(limits, [Ok(limit), Err(_)] if limit % 2 == 0)
                || matches!(limits, [Err(_), Ok(limit)] if limit % 2 == 1);
            assert!(is_whole && [200, 429].contains(&reply.status), "{reply:?}");
            reply.status == 200
        });
        passed.count()
    };
    let passed: usize = std::thread::scope(|scope| {
        let senders = [(); 8].map(|()| scope.spawn(sender));
        for turn in (1..).take_while(|_| senders.iter().any(|sender| !sender.is_finished())) {
            reload(&limiter, version(turn));
        }
        senders.into_iter().map(|sender| sender.join().unwrap()).sum()
    });
    assert!((2_000..2_050).contains(&passed), "{passed} passed");
}

#[tokio::test]
async fn a_reload_repeats_no_warning() {
    let log = Log::capture();
    let rules = || api(Rule::new(1, "1m").key(KeyBy::header("x-api-key")));
    let limiter = Site::default().limiter(rules());
    let app = behind(RateLimitLayer::new(limiter.clone()));
    for _ in 0..5 {
        send(&app, from("10.0.0.1").header("x-forwarded-for", "198.51.100.1")).await;
        reload(&limiter, rules());
    }
    let warnings = ["which is ignored", "refused under the address", "a request had no"];
    assert_eq!(warnings.map(|words| log.count(words)), [1; 3], "{}", log.text());
}
