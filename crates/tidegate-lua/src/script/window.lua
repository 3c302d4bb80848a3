--#if windows
-- Fixed, sliding and calendar windows. The state is a `Counter`: when it is spent, and the counts
-- of this window and of the previous one. A fixed window has the count of its resets for the latter.
local function window_step(ask, cost, now, commit, spent_at, current, previous)
  local MAX_COUNT, length, carry_over = 4294967295, ask.window, ask.carry_over
  if cost < 0 then
    if spent_at <= now then return true end
    if spent_at + (carry_over == 0 and previous or 0) == ask.stamp then
      current = math.max(0, current + cost)
    elseif carry_over > 0 and spent_at == ask.stamp + carry_over then
      previous = math.max(0, previous + cost)
    else
      return true
    end
    return true, spent_at, current, previous
  end

  local ends = spent_at - carry_over
  if now >= spent_at then
    ends, current, previous = ask.period_end or now - now % length + length, 0, 0
  elseif now >= ends then
    ends, current, previous = spent_at, 0, current
  elseif current == 0 and previous > 0 and carry_over == 0 then -- It was reset, and starts as a new key does.
    ends = ask.period_end or now - now % length + length
  end
  current = current + cost
  local room = ask.capacity - current
  local fits = previous <= room
  if not fits and room >= 0 then
    local left = math.min(ends - now, length) + 0.0 -- Lua 5.3 and later have integers, which wrap.
    local carried, allowed = left * previous, (length + 0.0) * room
    -- Products that round to one double are within 2^24 of each other, so their low bits decide.
    local LOW = 2^26
    fits = carry_over == 0 or carried < allowed
      or (carried == allowed and ((length % LOW) * (room % LOW) - (left % LOW) * (previous % LOW)) % LOW < LOW / 2)
  end
  if not (commit and (fits or commit == 'always')) then return fits end
  return fits, ends + carry_over, current < MAX_COUNT and current or MAX_COUNT, previous
end

-- This server's clock picks a calendar quota's period: it ends at the first of `edges` to come.
local function first_edge_after(edges, now)
  for edge in string.gmatch(edges, '%d+') do
    if now < edge + 0 then return edge + 0 end
  end
end
--#end
