--#if buckets
-- Token bucket and GCRA. The state is a `Counter`: when the level reaches 0, rounded up to a
-- microsecond; that rounding, in units of 1/rate µs; and the rate, which is the limit at the last
-- charge. Spans of time are such pairs too, so that a usual charge needs no division.

-- A counter's fourth number is the end of its penalty. A bucket on the server's clock that has none
-- keeps a note there, small enough to pass for a penalty long over: the second of its last write.

local TIME_DIGITS = 16

-- How long `tokens` take to drain, and the rounding of that span.
local function drain_time(tokens, window, rate)
  local span, remainder = muldiv(window, tokens, rate)
  if remainder == 0 then return span, 0 end
  return span + 1, rate - remainder
end

-- Each charge moves a bucket's end. Its key expires on a multiple of what this many charges add, up
-- to a minute, so that the others can leave the expiry alone.
local function expiry_grid(window, rate)
  local CHARGES, LONGEST = 32, 60 * SECOND
  local span = CHARGES * window / rate
  return span < SECOND and SECOND or span < LONGEST and span - span % SECOND or LONGEST
end

-- A penalty takes the note's place, and a debt can put a bucket's end any distance ahead. To show a
-- step of the clock all the same, n zeros before the penalty's end say that the bucket had at most
-- 2^n seconds to drain.
local function penalty_text(blocked_until, to_drain)
  local zeros = '0'
  while 2^#zeros * SECOND < to_drain do zeros = zeros .. '0' end
  return format('%s%016d', zeros, blocked_until)
end

local function bucket_step(ask, cost, now, commit, empty_at, rounding, rate)
  if cost < 0 then
    if empty_at <= now or rounding >= rate then return true end
    -- No more is given back than is still to drain of the charge.
    local span, span_rounding = drain_time(-cost, ask.window, rate)
    local left, left_rounding = drain_time(ask.charged, ask.window, rate)
    left = left - math.max(0, now - ask.stamp)
    if left <= 0 then return true end
    if left < span or (left == span and left_rounding > span_rounding) then span, span_rounding = left, left_rounding end
    empty_at, rounding = empty_at - span, rounding - span_rounding
    if rounding < 0 then empty_at, rounding = empty_at + 1, rounding + rate end
    if empty_at <= now then return true, now, 0, rate end
    return true, empty_at, rounding, rate
  end

  -- The level takes `span` to drain at the ask's limit, counting from `start`.
  local limit, start, span = ask.limit, now, empty_at - now
  if span <= 0 or rounding >= rate then
    if span < 0 and ask.waited then start = math.max(empty_at, now - ask.waited) end
    span, rounding = 0, 0
  elseif rate ~= limit then
    local whole, part = muldiv(span, rate, limit)
    part = part - rounding
    rounding = -part % limit
    span = whole + (part + rounding) / limit
  end
  if cost == ask.cost then
    span, rounding = span + ask.cost_span, rounding + ask.cost_rounding
  else
    local cost_span, cost_rounding = drain_time(cost, ask.window, limit)
    span, rounding = span + cost_span, rounding + cost_rounding
  end
  if rounding >= limit then span, rounding = span - 1, rounding - limit end

  if span < ask.full_span or (span == ask.full_span and rounding >= ask.full_rounding) then
    if not commit then return true end
    return true, start + span, rounding, limit
  elseif commit ~= 'always' then
    return false
  end
  local MAX_DRAIN, MAX_LEVEL = 316224e9, 8589934592
  local most, most_rounding = drain_time(MAX_LEVEL, ask.window, limit)
  if most > MAX_DRAIN then most, most_rounding = MAX_DRAIN, 0 end
  if span > most or (span == most and rounding < most_rounding) then span, rounding = most, most_rounding end
  return false, start + span, rounding, limit
end
--#end
