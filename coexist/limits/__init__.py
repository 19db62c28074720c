"""Puts caps in force in frameworks' allocators. Runs in any process that uses a framework.

allocators     gives each adapter its grant, now or when its framework is imported
import_hook    notices those imports
caches         empties the frameworks' caches
cap_reports    tells the watchdog that a cap is in force
"""
