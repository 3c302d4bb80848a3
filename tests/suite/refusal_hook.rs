//! What `on_refusal` is told.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Router, routing::get};
use tidegate::{ErrorKind, Guard, Limiter, RateLimitLayer, Rule};

use crate::support::{CLIENT, PausedClock, api, passes, request, statuses};

#[tokio::test]
async fn the_hook_sees_each_refusal_once_with_its_request_and_client() {
    let rules = api(Rule::new(1, "1m").route("/layer"))
        .rule("longer", Rule::new(1, "1h").route("/layer"))
        .rule("slow", Rule::new(0, "1h").route("/slow").plan_async(|_| async { None }))
        .rule("guard", Rule::new(0, "1m").manual())
        .rule("trial", Rule::new(0, "1m").route("/trial").shadow());
    let (seen, keys) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Vec::new())));
    let hook = {
        let (seen, keys) = (seen.clone(), keys.clone());
        move |refusal: &tidegate::Refusal<'_>| {
            let path = refusal.request().map(|request| request.uri.to_string());
            assert_eq!(refusal.client(), path.as_ref().and(CLIENT.parse().ok()));
            let (rule, is_shadow) =
                (refusal.decision().rule(), refusal.decision().is_shadow_refusal());
            seen.lock().unwrap().push(format!("{rule} {is_shadow} {}", path.unwrap_or_default()));
            keys.lock().unwrap().push(refusal.key().clone());
        }
    };
    let limiter = Limiter::builder(rules.build().unwrap()).on_refusal(hook).build();
    let app = Router::new()
        .route("/guard", get(async |guard: Guard| guard.check("guard").await.map(drop)));
    let app = app.fallback("ok").layer(RateLimitLayer::new(limiter.clone()));
    let paths = ["/layer", "/layer", "/slow", "/guard", "/trial"];
    assert_eq!(statuses(&app, paths.map(request)).await, [200, 429, 429, 429, 200]);
    assert_eq!(passes(&limiter, 2).await, 1);
    assert!(!limiter.peek("api", "key").await.unwrap().is_allowed());

    let expected = [
        "longer false /layer",
        "slow false /slow",
        "guard false /guard",
        "trial true /trial",
        "api false ",
    ];
    assert_eq!(*seen.lock().unwrap(), expected);
    let key = keys.lock().unwrap().remove(0);
    assert!(limiter.reset("longer", key).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn the_hook_sees_a_wait_that_gives_up_once() {
    let waits = Arc::new(Mutex::new(Vec::new()));
    let seen = waits.clone();
    let limiter = Limiter::builder(api(Rule::new(1, "1h")).build().unwrap())
        .clock(PausedClock::start())
        .on_refusal(move |it| seen.lock().unwrap().push(it.decision().retry_after()))
        .build();
    passes(&limiter, 1).await;
    let waited = limiter.query("api", "key").longest_wait(Duration::from_secs(1)).wait().await;
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::WaitTooLong);
    assert_eq!(*waits.lock().unwrap(), [Some(Duration::from_secs(3_600))]);
}
