-- Runs a batch of calls as `Record::apply` would. wire.rs describes KEYS, ARGV and the reply.
--
-- The source is this file, window.lua, bucket.lua, log.lua, credit.lua, asks.lua and run.lua. A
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

--#if buckets credits
-- The quotient and remainder of a * b / c.
local function muldiv(a, b, c)
  local EXACT = 8e15
  -- Lua 5.3 and later also have integers, whose products wrap.
  local product = (a + 0.0) * b
  if product < EXACT then
    local remainder = product % c
    return (product - remainder) / c, remainder
  end
  local a_remainder = a % c
  local a_quotient, quotient, remainder = (a - a_remainder) / c, 0, 0
  while b > 0 do
    if b % 2 == 1 then
      b, quotient, remainder = b - 1, quotient + a_quotient, remainder + a_remainder
      if remainder >= c then quotient, remainder = quotient + 1, remainder - c end
    end
    b, a_quotient, a_remainder = b / 2, a_quotient * 2, a_remainder * 2
    if a_remainder >= c then a_quotient, a_remainder = a_quotient + 1, a_remainder - c end
  end
  return quotient, remainder
end
--#end
