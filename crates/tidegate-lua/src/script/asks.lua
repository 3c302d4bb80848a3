-- Makes a table of each ask, with the time and the `step` of its algorithm. The tables take the
-- places of the arguments, since a list of their own would cost an allocation.

-- Digits in base 64 start at the byte of '0'. This is what two, six and eight zeros add up to.
local TWO_ZEROS, SIX_ZEROS, EIGHT_ZEROS = 48 * 65, 48 * (64^6 - 1) / 63, 48 * (64^8 - 1) / 63
local keys, asks = KEYS, ARGV
local program, ASK_LENGTH = asks[1], 21
local whole_high, whole_low, count_high, count_low = byte(program, 1, 4)
local read_whole, ask_count = whole_high * 64 + whole_low - TWO_ZEROS, count_high * 64 + count_low - TWO_ZEROS
local position = 5

local server_seconds, server_micros, server_now = '', '', nil
for index = 1, ask_count do
  -- One call reads all the digits, in a third of the time that decimal numbers would take.
  local algorithm, a1, a2, a3, a4, a5, a6, c1, c2, c3, c4, c5, c6, w1, w2, w3, w4, w5, w6, w7, w8 =
    byte(program, position, position + ASK_LENGTH - 1)
  position = position + ASK_LENGTH
  local ask = {
    capacity = ((((a1 * 64 + a2) * 64 + a3) * 64 + a4) * 64 + a5) * 64 + a6 - SIX_ZEROS,
    cost = ((((c1 * 64 + c2) * 64 + c3) * 64 + c4) * 64 + c5) * 64 + c6 - SIX_ZEROS,
    window = ((((((w1 * 64 + w2) * 64 + w3) * 64 + w4) * 64 + w5) * 64 + w6) * 64 + w7) * 64 + w8 - EIGHT_ZEROS,
    -- A table that grows is copied, so the fields that are set below start as `false`.
    now = false, step = false,
    --#if windows
    carry_over = false,
    --#end
    --#if buckets
    limit = false, noted_format = false, moves = false,
    cost_span = false, cost_rounding = false, full_span = false, full_rounding = false,
    --#end
  }
  local particular, rare = '', ''
  if asks[index + 1] then particular, rare = match(asks[index + 1], '(.*),(.*)') end
  if rare ~= '' then
    local block_for, shadow, waited, charged, stamp, now = match(rare, '(%d+) (%d) (%d+) (%d+) (%d+) ?(%d*)')
    ask.block_for, ask.shadow, ask.waited = block_for ~= '0' and block_for + 0, shadow == '1', waited + 0
    ask.charged, ask.stamp = charged + 0, stamp + 0
    ask.now, ask.has_supplied_time = now ~= '' and now + 0, now ~= ''
  end
  if not ask.now then
    if not server_now then
      local time = redis.pcall('TIME')
      if time.err then return 'no clock' end -- See server.rs. Nothing may be written before this.
      server_seconds, server_micros = time[1], time[2]
      server_now = server_seconds * SECOND + server_micros
    end
    ask.now = server_now
  end

  --#if windows
  local FIXED, SLIDING, CALENDAR = 102, 115, 99 -- f, s, c
  if algorithm == SLIDING or algorithm == FIXED or algorithm == CALENDAR then
    ask.step, ask.carry_over = window_step, algorithm == SLIDING and ask.window or 0
    if algorithm == CALENDAR then
      ask.period_end, ask.has_edges_by_item = first_edge_after(particular, ask.now), particular == ''
    elseif particular ~= '' then -- From first use.
      ask.period_end = ask.now + ask.window
    end
  end
  --#end
  --#if buckets
  local TOKEN_BUCKET, GCRA = 116, 103 -- t, g
  if algorithm == TOKEN_BUCKET or algorithm == GCRA then
    ask.step, ask.limit = bucket_step, particular + 0
    ask.cost_span, ask.cost_rounding = drain_time(ask.cost, ask.window, ask.limit)
    ask.full_span, ask.full_rounding = drain_time(ask.capacity, ask.window, ask.limit)
    -- How the bucket is written with its note, given its end and its rounding.
    ask.noted_format = not ask.has_supplied_time and '%d %d ' .. particular .. ' ' .. server_seconds
  end
  --#end
  --#if logs
  local SLIDING_LOG, LEASE = 108, 105 -- l, i
  if algorithm == SLIDING_LOG or algorithm == LEASE then
    ask.step, ask.is_log, ask.is_lease = log_step, true, algorithm == LEASE
  end
  --#end
  asks[index] = ask
end
