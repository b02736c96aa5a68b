"""Agent runs: their costs, cost trees and findings."""
