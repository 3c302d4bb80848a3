-- Runs a batch of calls as `Record::apply` would. wire.rs describes KEYS, ARGV and the reply.
--
-- The source is this file, window.lua, bucket.lua, log.lua, asks.lua and run.lua, in that order. A
-- run gets the lines between `--#if` and `--#end` only if it uses one of the families of algorithms
-- that are named after the `if`; see script.rs.
--
-- Each family is one function:
--
--   fits, spent_at, first, second = step(ask, cost, now, commit, spent_at, first, second)
--
-- It says whether `cost` fits. It adds the cost if `commit` is 'fitting' and it does fit, or if
-- `commit` is 'always'. A negative cost is a refund. It returns a state only if it has a new one.
--
-- Numbers are doubles, exact below 2^53. They become text only through %d: `..` keeps 14 digits,
-- and some servers would write 1e+09.

local byte, format, match, call = string.byte, string.format, string.match, redis.call
--#if buckets logs
local sub, tonumber = string.sub, tonumber
--#end
-- Times are in microseconds. A stored one above MAX_TIME is not ours.
local SECOND, MAX_TIME = 1e6, 9e15
